//! Tasks that a user can start with one command of their client.

use super::{Object, ToolGroup, ToolSet};
use crate::error::{Error, Result, suggestion};

pub(crate) struct Prompt {
    pub name: &'static str,
    pub description: &'static str,
    pub arguments: &'static [Argument],
    needs: ToolGroup,
    /// Takes the arguments' values, in their order.
    write: fn(&[&str]) -> String,
}

pub(crate) struct Argument {
    pub name: &'static str,
    pub description: &'static str,
    /// An argument without one is required.
    pub default: Option<&'static str>,
}

const PROMPTS: &[Prompt] = &[
    Prompt {
        name: "analyze_data",
        description: "Analyse a data file with Python, and answer with numbers and a plot.",
        arguments: &[
            Argument { name: "path", description: "The file, in the workspace.", default: None },
            Argument {
                name: "question",
                description: "What to find out.",
                default: Some("What is in it, and what stands out?"),
            },
        ],
        needs: ToolGroup::Code,
        write: |values| {
            format!(
                "Analyse the file `{}` with run_code, and answer this: {}\n\n\
                 Load all of it, and look at its size, columns, types and missing values first. Compute every \
                 number in code, and print summaries and not whole tables. Draw one plot with labelled axes, if \
                 matplotlib is there. In the answer, say how many rows each number rests on and what you left \
                 out, and name no unit that the data does not state.",
                values[0], values[1]
            )
        },
    },
    Prompt {
        name: "fix_tests",
        description: "Run the project's tests, and fix what fails.",
        arguments: &[Argument {
            name: "command",
            description: "How to run the tests.",
            default: Some("the one that the project's README or CI names"),
        }],
        needs: ToolGroup::Terminal,
        write: |values| {
            format!(
                "Run this project's tests with run_command. The command is: {}\n\n\
                 If it is still running when the call returns, follow it with read_output. For each failure, find \
                 the cause, and make the smallest change that fixes it. Do not weaken or skip a test to make it \
                 pass. If the sandbox is what stands in the way, tell me the flag that the warning names. End by \
                 running all the tests again, and report what failed, what you changed, and what still fails.",
                values[0]
            )
        },
    },
];

impl ToolSet {
    pub(crate) fn prompts(&self) -> impl Iterator<Item = &'static Prompt> {
        PROMPTS.iter().filter(|it| self.groups.contains(&it.needs))
    }

    pub(crate) fn prompt(&self, name: &str, given: &Object) -> Result<(&'static Prompt, String)> {
        let name = format!("{name:.64}");
        let prompt = self.prompts().find(|it| it.name == name).ok_or_else(|| {
            Error::invalid(format!(
                "unknown prompt `{name}`{}",
                suggestion(&name, self.prompts().map(|it| it.name))
            ))
        })?;
        if let Some(unknown) = given.keys().find(|key| prompt.arguments.iter().all(|it| it.name != *key)) {
            return Err(Error::invalid(format!("{name} has no argument `{unknown:.64}`")));
        }
        let value = |argument: &Argument| {
            // Clients send an empty text for a field that was left blank.
            let value = match given.get(argument.name).filter(|it| !it.is_null() && *it != "") {
                Some(value) => value.as_str(),
                None => argument.default,
            };
            value.ok_or_else(|| Error::invalid(format!("{name} needs `{}`, as text", argument.name)))
        };
        Ok((prompt, (prompt.write)(&prompt.arguments.iter().map(value).collect::<Result<Vec<_>>>()?)))
    }
}
