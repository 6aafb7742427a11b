//! Splits a Containerfile into instructions, as BuildKit does, without judging them.
//!
//! The `parse-dockerfile` crate (0.1.9) takes a `RUN`'s heredoc only as its first word, and only one, so it would
//! read the body of `RUN cat <<EOF` as instructions.

use std::collections::HashMap;

use super::ARCHITECTURE;

const STANDARD_FRONTENDS: [&str; 2] = ["docker/dockerfile", "docker/dockerfile-upstream"];

pub(crate) struct Containerfile {
    /// The frontend that a `# syntax=` directive names.
    syntax: Option<String>,
    pub escape: char,
    pub instructions: Vec<Instruction>,
}

/// For `ONBUILD`, the instruction that it holds.
pub(crate) struct Instruction {
    /// Where it starts, counted from 1.
    pub line: usize,
    pub is_on_build: bool,
    /// In capitals.
    pub verb: String,
    /// Such as `--from=build`.
    pub flags: Vec<String>,
    /// All after the flags.
    pub text: String,
    /// The words of that, with their quotes.
    pub arguments: Vec<String>,
    pub heredocs: Vec<Heredoc>,
}

pub(crate) struct Heredoc {
    /// What its last line is.
    pub name: String,
    /// The lines before that, as they were written.
    pub body: String,
    /// Its name has no quotes.
    pub expands: bool,
    strips_tabs: bool,
}

impl Containerfile {
    pub fn parse(text: &str) -> Self {
        let lines: Vec<&str> = text.trim_start_matches('\u{feff}').lines().collect();
        let directives: HashMap<String, &str> = lines.iter().map_while(|line| directive(line)).collect();
        let escape = if directives.get("escape") == Some(&"`") { '`' } else { '\\' };
        let as_ends = |(index, line): (usize, &&'_ str)| {
            [false, true].map(|strips| ((strips, stripped(line, strips).to_owned()), index))
        };
        let last_seen: HashMap<_, _> = lines.iter().enumerate().flat_map(as_ends).collect();

        let mut rest = lines.iter().copied().enumerate();
        let mut instructions = Vec::new();
        while let Some((start, joined)) = logical_line(&mut rest, escape) {
            let mut instruction = Instruction::new(start + 1, &joined, escape);
            let takes_heredocs = ["RUN", "COPY", "ADD"].contains(&instruction.verb.as_str());
            for heredoc in heredocs(&instruction.arguments).filter(|_| takes_heredocs) {
                // Without its last line it is something else, such as the shift in `$((1 << 4))`.
                if last_seen
                    .get(&(heredoc.strips_tabs, heredoc.name.clone()))
                    .is_some_and(|index| *index > start)
                {
                    let body = rest
                        .by_ref()
                        .take_while(|(_, line)| stripped(line, heredoc.strips_tabs) != heredoc.name);
                    let body = body.flat_map(|(_, line)| [line, "\n"]).collect();
                    instruction.heredocs.push(Heredoc { body, ..heredoc });
                }
            }
            instructions.push(instruction);
        }
        Self { syntax: directives.get("syntax").map(|name| (*name).into()), escape, instructions }
    }

    /// What a `# syntax=` directive names, unless that is the usual language.
    pub fn foreign_frontend(&self) -> Option<&str> {
        self.syntax.as_deref().filter(|name| {
            let repository =
                name.trim_start_matches("docker.io/").split([':', '@']).next().unwrap_or_default();
            !STANDARD_FRONTENDS.contains(&repository)
        })
    }

    /// Whether it needs the files beside it.
    pub fn copies_files(&self) -> bool {
        let others = ["from=", "type=cache", "type=tmpfs", "type=secret", "type=ssh"];
        let binds =
            |mount: &str| !mount.split(',').any(|option| others.iter().any(|it| option.starts_with(it)));
        self.instructions.iter().any(|it| match it.verb.as_str() {
            "COPY" | "ADD" => it.flag_values("--from").next().is_none(),
            _ => it.flag_values("--mount").any(binds),
        })
    }
}

impl Instruction {
    fn new(line: usize, text: &str, escape: char) -> Self {
        let mut words = words(text, escape).into_iter().peekable();
        let is_on_build = words.next_if(|word| word.eq_ignore_ascii_case("ONBUILD")).is_some();
        let verb = words.next().unwrap_or_default().to_uppercase();
        let flags =
            std::iter::from_fn(|| words.next_if(|word| word.starts_with("--"))).map(String::from).collect();
        let start = words.peek().map_or(text.len(), |first| first.as_ptr().addr() - text.as_ptr().addr());
        let (text, arguments) = (text[start..].trim_end().into(), words.map(String::from).collect());
        Self { line, is_on_build, verb, flags, text, arguments, heredocs: Vec::new() }
    }

    pub fn flag_values<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.flags.iter().filter_map(move |flag| flag.strip_prefix(name)?.strip_prefix('='))
    }

    /// Its arguments, if they are written as a JSON array.
    pub fn json(&self) -> Option<Vec<String>> {
        serde_json::from_str(&self.text).ok()
    }

    /// For messages.
    pub fn summary(&self) -> String {
        format!(
            "`{:.80}`",
            [std::slice::from_ref(&self.verb), &self.flags[..], &self.arguments[..]].concat().join(" ")
        )
    }
}

impl Heredoc {
    pub fn text(&self) -> String {
        self.body.split_inclusive('\n').map(|line| stripped(line, self.strips_tabs)).collect()
    }
}

/// The value of an `ARG` that builders define by themselves, such as `TARGETARCH`.
pub(crate) fn platform_argument(name: &str) -> Option<String> {
    match name.strip_prefix("TARGET").or(name.strip_prefix("BUILD"))? {
        "OS" => Some("linux".into()),
        "ARCH" => Some(ARCHITECTURE.into()),
        "PLATFORM" => Some(format!("linux/{ARCHITECTURE}")),
        _ => None,
    }
}

fn stripped(line: &str, strips_tabs: bool) -> &str {
    if strips_tabs { line.trim_start_matches('\t') } else { line }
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
fn words(text: &str, escape: char) -> Vec<&str> {
    let (mut quote, mut is_escaped) = (None, false);
    let separates = |character: char| {
        match (character, quote) {
            _ if is_escaped => is_escaped = false,
            (_, None | Some('"')) if character == escape => is_escaped = true,
            ('"' | '\'', None) => quote = Some(character),
            (_, Some(open)) => quote = quote.filter(|_| character != open),
            (_, None) => return character.is_whitespace(),
        }
        false
    };
    text.split(separates).filter(|word| !word.is_empty()).collect()
}

/// Each of `<<EOF`, `<<-'EOF'`, `3<<EOF` and `<< EOF`, still without its body.
fn heredocs(words: &[String]) -> impl Iterator<Item = Heredoc> {
    words.iter().enumerate().filter_map(|(index, word)| {
        let rest = word.trim_start_matches(|it: char| it.is_ascii_digit()).strip_prefix("<<")?;
        let written = match rest.strip_prefix('-').unwrap_or(rest) {
            "" => words.get(index + 1)?,
            name => name,
        };
        let name = Some(written.replace(['"', '\'', '\\'], ""))
            .filter(|name| !name.is_empty() && !name.contains('<'))?;
        Some(Heredoc {
            expands: name == written,
            name,
            body: String::new(),
            strips_tabs: rest.starts_with('-'),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outline(text: &str) -> Vec<String> {
        let describe = |it: &Instruction| {
            let heredoc = if it.heredocs.is_empty() { "" } else { " heredoc" };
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
