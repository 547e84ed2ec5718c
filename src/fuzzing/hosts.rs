//! Properties of the host file reader.

use std::collections::HashSet;

use crate::Hosts;

/// A file is refused in one line, or lists distinct addresses that survive being written out.
pub(super) fn host_file(data: &[u8]) {
    let hosts = match Hosts::from_bytes(data) {
        Ok(hosts) => hosts,
        Err(error) => return assert!(!error.to_string().contains(char::is_control)),
    };
    assert!(!hosts.servers().is_empty());
    let mut seen = HashSet::new();
    let mut text = String::new();
    for (role, addresses) in [("client", hosts.clients()), ("server", hosts.servers())] {
        // Backwards, so that only the ids can restore the order.
        for (id, address) in addresses.iter().enumerate().rev() {
            assert!(address.port() != 0 && seen.insert(address));
            text += &format!("{role} {address} {id}\r\n");
        }
    }
    match text.parse::<Hosts>() {
        Ok(again) => assert_eq!(again, hosts),
        // A long name with a large count can outgrow the size limit once it is spelled out.
        Err(error) => assert_eq!(error.kind(), crate::ErrorKind::TooLarge),
    }
}
