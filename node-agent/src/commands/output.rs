//! Tables for people, and JSON for programs.

use std::io::Write;

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde::Serialize;
use tabwriter::TabWriter;

#[derive(Args)]
pub struct OutputArgs {
    /// How the result is written.
    #[arg(short, long, value_enum, default_value_t = Format::Table, value_name = "FORMAT")]
    output: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Table,
    Json,
}

impl OutputArgs {
    pub fn print<T: Serialize>(&self, value: &T, as_table: impl FnOnce(&T) -> Result<String>) -> Result<()> {
        match self.output {
            Format::Table => print(&as_table(value)?),
            Format::Json => print_json(value),
        }
    }
}

/// For results that are rows.
#[derive(Args)]
pub struct RowsArgs {
    /// How the result is written.
    #[arg(short, long, value_enum, default_value_t = RowsFormat::Table, value_name = "FORMAT")]
    pub output: RowsFormat,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum RowsFormat {
    Table,
    Json,
    Csv,
}

/// A spreadsheet would run a cell that begins like a formula, so such a cell gets an apostrophe in front.
pub fn csv<const N: usize>(head: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Result<String> {
    let as_text = |cell: String| {
        let is_formula = cell.starts_with(['\t', '\r']) || cell.trim_start().starts_with(['=', '+', '-', '@']);
        if is_formula { format!("'{cell}") } else { cell }
    };
    let mut writer = csv::Writer::from_writer(Vec::new());
    for row in [head.map(str::to_owned)].into_iter().chain(rows) {
        writer.write_record(row.map(as_text))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// Writes to standard output. A reader that has gone, as `head` does, is no error.
pub fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(&(serde_json::to_string_pretty(value)? + "\n"))
}

/// Cells may hold what a pod or its agent wrote, so control characters become spaces.
pub fn table<const N: usize>(head: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Result<String> {
    let mut writer = TabWriter::new(Vec::new());
    for row in [head.map(str::to_owned)].into_iter().chain(rows) {
        writeln!(writer, "{}", row.map(|cell| cell.replace(char::is_control, " ")).join("\t"))?;
    }
    let text = String::from_utf8(writer.into_inner()?)?;
    Ok(text.lines().map(|line| format!("{}\n", line.trim_end())).collect())
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_text_stays_text_in_csv() {
        let rows = [["=1+1".to_owned(), "a,\"b\"\nc".to_owned()], [" @x".to_owned(), "0.5".to_owned()]];
        assert_eq!(csv(["one", "two"], rows).unwrap(), "one,two\n'=1+1,\"a,\"\"b\"\"\nc\"\n' @x,0.5\n");
    }

    #[test]
    fn a_cell_cannot_break_the_table_or_steer_the_terminal() {
        let rows = [["a\tb\nc".to_owned(), "\x1b[2J".to_owned()], ["d".to_owned(), String::new()]];
        assert_eq!(table(["ONE", "TWO"], rows).unwrap(), "ONE    TWO\na b c   [2J\nd\n");
    }
}
