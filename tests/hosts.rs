//! Host files, through the library and the command.

#[cfg(all(feature = "cli", unix))]
pub mod process;

use std::fs;

use tensorduct::{Address, ErrorKind, Hosts};

fn shown(addresses: &[Address]) -> String {
    addresses.iter().map(Address::to_string).collect::<Vec<_>>().join(" ")
}

#[test]
fn every_form_is_told_by_its_columns() {
    for (text, servers) in [
        ("10.0.0.1", "10.0.0.1:30050"),
        ("10.0.0.1 40000\nNode1:40000\n[::1]:40000", "10.0.0.1:40000 node1:40000 [::1]:40000"),
        ("a 65534 2\nb", "a:65534 a:65535 b:30050"),
        ("2 c 40002\n0 a 40000\n1 b:40001", "a:40000 b:40001 c:40002"),
        ("a\n1 b 40001", "a:30050 b:40001"),
        ("a slots=8\nme@b slots = 2 max_slots=4\nc:4000 cpu=2", "a:30050 b:30050 c:4000"),
        ("::1\nfd00::1:2 4000\n[fd00::2] 4000", "[::1]:30050 [fd00::1:2]:4000 [fd00::2]:4000"),
        ("server\nserver 4000 1\nclient slots=1", "server:30050 server:4000 client:30050"),
        ("\u{feff}# a, b\r\n\r\n\ta\t4000 # x\r\n\u{feff}b\rc", "a:4000 b:30050 c:30050"),
    ] {
        let hosts: Hosts = text.parse().unwrap();
        assert_eq!((&*shown(hosts.servers()), hosts.clients()), (servers, &[][..]), "{text}");
    }
}

#[test]
fn ids_count_within_each_role() {
    let text = "client d:4000 1\nserver b:4000 1\nCLIENT c 4000 0\nserver a:4000 0";
    let hosts: Hosts = text.parse().unwrap();
    assert_eq!(shown(hosts.servers()), "a:4000 b:4000");
    assert_eq!(shown(hosts.clients()), "c:4000 d:4000");
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (text, line, words) in [
        ("node\r\n\r\nNODE.:30050", 3, "already on line 1"),
        ("a 4000 3\na 4002", 2, "already on line 1"),
        ("::1\n[0::1]", 2, "already on line 1"),
        ("server a:1 0\nclient a:1 0", 2, "already on line 1"),
        ("0 a 1\n2 b 1", 2, "no server 1"),
        ("0 a 1\n0 b 1", 2, "server 0 is already on line 1"),
        ("a\nclient b:1 1", 2, "no client 0"),
        ("a\n0 b 1", 2, "ambiguous"),
        ("a 65536", 1, "65536"),
        ("a:65536", 1, "65536"),
        ("a:0", 1, "1 to 65535"),
        ("a 65535 2", 1, "past port 65535"),
        ("a 4000 0", 1, "count"),
        ("a:4000 2", 1, "ambiguous"),
        ("::1:4000", 1, "[::1]:4000"),
        ("a port=22", 1, "ambiguous"),
        ("a slots=many", 1, "slots=N"),
        ("server a 4000", 1, "both a port and an id"),
        ("server a:1 x", 1, "the id"),
        ("node[1-4]", 1, "scontrol"),
        ("a,b", 1, "comma"),
        ("a 1 2 3", 1, "too many columns"),
        (&"a".repeat(513), 1, "512 bytes"),
    ] {
        let error = text.parse::<Hosts>().unwrap_err().to_string();
        assert!(error.starts_with(&format!("line {line}: ")) && error.contains(words), "{error}");
    }
}

#[test]
fn a_file_needs_a_server() {
    for text in ["", "# none\n\n", "client a:4000 0"] {
        assert!(text.parse::<Hosts>().unwrap_err().to_string().contains("no server"));
    }
}

#[test]
fn addresses_and_bytes_are_bounded() {
    assert_eq!("a 1 65535\nb".parse::<Hosts>().unwrap().servers().len(), 65_536);
    assert_eq!("a 1 65535\nb\nc".parse::<Hosts>().unwrap_err().kind(), ErrorKind::TooLarge);

    let file = tempfile::NamedTempFile::new().unwrap();
    let full = "a #".to_owned() + &"x".repeat((16 << 20) - 3);
    fs::write(&file, &full).unwrap();
    assert_eq!(shown(Hosts::load(&file).unwrap().servers()), "a:30050");
    fs::write(&file, full + "x").unwrap();
    assert_eq!(Hosts::load(&file).unwrap_err().kind(), ErrorKind::TooLarge);
}

#[test]
fn a_file_from_powershell_is_read() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let bytes: Vec<_> = "\u{feff}a 4000\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(&file, bytes).unwrap();
    assert_eq!(shown(Hosts::load(&file).unwrap().servers()), "a:4000");
}

#[cfg(all(feature = "cli", unix))]
#[tokio::test]
async fn the_command_shows_a_file_or_its_mistake() {
    let sandbox = process::Sandbox::new();
    fs::write(sandbox.path("good"), "1 ::1 4001\n0 a 8\nclient c:4000 0").unwrap();
    fs::write(sandbox.path("bad"), "a\nb 70000").unwrap();

    let json = sandbox.run("hosts good --json").await.json();
    assert_eq!(json, serde_json::json!({ "servers": ["a:8", "[::1]:4001"] }));
    let plain = sandbox.run("hosts good").await;
    plain.succeeds(&["server [::1]:4001 1", "client c:4000 0", "slots=N"]);
    assert_eq!(plain.stdout.parse::<Hosts>().unwrap(), Hosts::load(sandbox.path("good")).unwrap());
    sandbox.run("hosts bad --json").await.fails(&["\"bad\"", "line 2", "70000"]);
    sandbox.run("hosts absent").await.fails(&["cannot read", "absent"]);
}
