//! Splits a Containerfile into instructions, as BuildKit does, without judging them.
//!
//! The parsers on crates.io miss a heredoc that is not an instruction's first word, as in `RUN cat <<EOF`.

use std::collections::HashMap;

pub(crate) struct Containerfile {
    /// The frontend that a `# syntax=` directive names.
    #[cfg_attr(not(feature = "containers"), allow(dead_code))]
    pub syntax: Option<String>,
    pub instructions: Vec<Instruction>,
}

/// For `ONBUILD`, the instruction that it holds.
#[derive(Debug, PartialEq)]
pub(crate) struct Instruction {
    /// Where it starts, counted from 1.
    pub line: usize,
    /// In capitals.
    pub verb: String,
    /// Such as `--from=build`.
    pub flags: Vec<String>,
    /// The words after the flags, with their quotes.
    pub arguments: Vec<String>,
    pub has_heredoc: bool,
}

impl Containerfile {
    pub fn parse(text: &str) -> Self {
        let lines: Vec<&str> = text.trim_start_matches('\u{feff}').lines().collect();
        let directives: HashMap<String, &str> = lines.iter().map_while(|line| directive(line)).collect();
        let escape = if directives.get("escape") == Some(&"`") { '`' } else { '\\' };
        let last_seen: HashMap<&str, usize> =
            lines.iter().enumerate().map(|(index, line)| (line.trim_start_matches('\t'), index)).collect();

        let mut rest = lines.iter().copied().enumerate();
        let mut instructions = Vec::new();
        while let Some((start, joined)) = logical_line(&mut rest, escape) {
            let mut instruction = Instruction::new(start + 1, &joined);
            let takes_heredocs = ["RUN", "COPY", "ADD"].contains(&instruction.verb.as_str());
            for end in heredoc_ends(&instruction.arguments).filter(|_| takes_heredocs) {
                // Without its last line it is something else, such as the shift in `$((1 << 4))`.
                if last_seen.get(end.as_str()).is_some_and(|index| *index > start) {
                    rest.find(|(_, line)| line.trim_start_matches('\t') == end);
                    instruction.has_heredoc = true;
                }
            }
            instructions.push(instruction);
        }
        Self { syntax: directives.get("syntax").map(|name| (*name).into()), instructions }
    }

    /// Whether it needs the files beside it.
    pub fn copies_files(&self) -> bool {
        self.instructions.iter().any(|Instruction { verb, flags, .. }| match verb.as_str() {
            "COPY" | "ADD" => !flags.iter().any(|flag| flag.starts_with("--from=")),
            _ => flags.iter().any(|flag| flag.starts_with("--mount=") && !flag.contains("from=")),
        })
    }
}

impl Instruction {
    fn new(line: usize, text: &str) -> Self {
        let mut words = words(text).into_iter().peekable();
        words.next_if(|word| word.eq_ignore_ascii_case("ONBUILD"));
        let verb = words.next().unwrap_or_default().to_uppercase();
        let flags = std::iter::from_fn(|| words.next_if(|word| word.starts_with("--"))).collect();
        Self { line, verb, flags, arguments: words.collect(), has_heredoc: false }
    }
}

/// A comment of the form `# name=value`. Those at the very top are settings for the parser.
fn directive(line: &str) -> Option<(String, &str)> {
    let (name, value) = line.trim().strip_prefix('#')?.split_once('=')?;
    let name = name.trim().to_lowercase();
    ["syntax", "escape", "check"].contains(&name.as_str()).then(|| (name, value.trim()))
}

/// The next instruction with its continuation lines, and the index of its first.
fn logical_line<'a>(
    lines: &mut impl Iterator<Item = (usize, &'a str)>,
    escape: char,
) -> Option<(usize, String)> {
    let (mut start, mut joined) = (None, String::new());
    for (index, line) in lines.filter(|(_, line)| line.trim_start().starts_with(|first| first != '#')) {
        start.get_or_insert(index);
        let continued = line.trim_end().strip_suffix(escape);
        joined.push_str(continued.unwrap_or(line));
        if continued.is_none() {
            break;
        }
    }
    start.map(|index| (index, joined))
}

/// Splits at white space that is not quoted or escaped.
fn words(text: &str) -> Vec<String> {
    let (mut quote, mut is_escaped) = (None, false);
    let separates = |character: char| {
        match (character, quote) {
            _ if is_escaped => is_escaped = false,
            ('\\', None | Some('"')) => is_escaped = true,
            ('"' | '\'', None) => quote = Some(character),
            (_, Some(open)) => quote = quote.filter(|_| character != open),
            (_, None) => return character.is_whitespace(),
        }
        false
    };
    text.split(separates).filter(|word| !word.is_empty()).map(String::from).collect()
}

/// The line that ends each of `<<EOF`, `<<-'EOF'`, `3<<EOF` and `<< EOF`.
fn heredoc_ends(words: &[String]) -> impl Iterator<Item = String> {
    words.iter().enumerate().filter_map(|(index, word)| {
        let name = word.trim_start_matches(|it: char| it.is_ascii_digit()).strip_prefix("<<")?;
        let name = match name.strip_prefix('-').unwrap_or(name) {
            "" => words.get(index + 1)?,
            name => name,
        };
        Some(name.replace(['"', '\'', '\\'], "")).filter(|name| !name.is_empty() && !name.contains('<'))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outline(text: &str) -> Vec<String> {
        let describe = |it: &Instruction| {
            let heredoc = if it.has_heredoc { " heredoc" } else { "" };
            format!("{} {}{}{heredoc}", it.line, it.verb, it.flags.concat())
        };
        Containerfile::parse(text).instructions.iter().map(describe).collect()
    }

    #[test]
    fn continuation_lines_belong_to_their_instruction() {
        let text =
            "from a\r\n\nRUN \\ \n # why\n\n  --mount=type=cache \\\n  copy --x\nONBUILD COPY --link a b";
        assert_eq!(outline(text), ["1 FROM", "3 RUN--mount=type=cache", "8 COPY--link"]);
        assert_eq!(
            outline("# escape=`\nRUN a \\\nRUN `\n --network=none b"),
            ["2 RUN", "3 RUN--network=none"]
        );
    }

    #[test]
    fn a_heredocs_body_holds_no_instruction() {
        for start in
            ["RUN <<E", "RUN cat <<'E' > f", "RUN cat > f << E", "RUN a 3<<-\"E\"", "RUN <<A cat <<E"]
        {
            let text = format!("{start}\nCOPY a b\nA\nFROM c\nE\nUSER d");
            assert_eq!(outline(&text), ["1 RUN heredoc", "6 USER"], "{start}");
        }
    }

    #[test]
    fn what_only_looks_like_a_heredoc_is_none() {
        for start in ["RUN echo 'a <<E'", r#"RUN ["a", " <<E"]"#, "RUN cat <<<E", "RUN echo $((1 << 4))"] {
            assert_eq!(outline(&format!("{start}\nUSER d\nE")), ["1 RUN", "2 USER", "3 E"], "{start}");
        }
    }

    #[test]
    fn only_a_flag_says_that_files_come_from_another_stage() {
        let copies = |text| Containerfile::parse(text).copies_files();
        assert!(copies("COPY from=a /b") && copies("RUN --mount=from=a,target=/a --mount=target=/b c"));
        assert!(!copies("COPY \\\n --from=a b c") && !copies("RUN docker run --mount=a \\\n add b"));
    }
}
