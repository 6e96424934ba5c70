use std::path::Path;

use crate::run;

fn stdout(line: &str) -> String {
    let output = run(Path::new("."), line);
    assert!(output.status.success(), "{line}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn every_command_has_examples_completions_and_a_row_in_the_manual() {
    let (help, manual) = (stdout("--help"), include_str!("../../../docs/commands.md"));
    let scripts = ["bash", "zsh", "fish"].map(|shell| stdout(&format!("completions {shell}")));
    let rows = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names: Vec<_> = rows.map_while(|row| row.split_whitespace().next()).collect();
    assert!(names.contains(&"generate"), "{help}");
    for name in names.into_iter().filter(|name| *name != "help") {
        let help = stdout(&format!("{name} --help"));
        let (_, examples) = help.split_once("\nExample").unwrap_or_default();
        assert!(examples.contains(&format!("isobit {name}")), "{name}");
        assert!(scripts.iter().all(|script| script.contains(name)), "{name}");
        assert!(manual.contains(&format!("| `{name} ")), "{name}");
    }
}
