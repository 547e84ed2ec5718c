//! Prints one line for each public item in the rustdoc JSON file that is its argument.

use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args_os().nth(1).ok_or("give the path of a rustdoc JSON file")?;
    let api = public_api::Builder::from_rustdoc_json(path).omit_blanket_impls(true).build()?;
    // Which of these a type has is the compiler's business, and changes with its version.
    let unstable = ["Freeze", "UnsafeUnpin", "UnwindSafe", "StructuralPartialEq"];
    for line in api.items().map(ToString::to_string) {
        if !unstable.iter().any(|name| line.contains(&format!("{name} for "))) {
            // Whether a struct's private field has a name is no part of the API.
            let hidden = line.strip_suffix("(_)").filter(|_| line.contains("pub struct "));
            println!("{}", hidden.unwrap_or(&line));
        }
    }
    Ok(())
}
