//! The files at a project's top from which editors and agents start programs without asking.

/// Single files, since their directories also hold rules and prompts that a sandbox should be able to edit.
pub(crate) const SETTINGS_FILES: &[&str] = &[
    // MCP servers, and agents' hooks.
    ".mcp.json",
    ".aider.conf.yml",
    ".amazonq/mcp.json",
    ".claude/settings.json",
    ".claude/settings.local.json",
    ".codex/config.toml",
    ".codex/hooks.json",
    ".cursor/hooks.json",
    ".cursor/mcp.json",
    ".gemini/settings.json",
    ".kiro/settings/mcp.json",
    ".opencode/opencode.json",
    ".opencode/opencode.jsonc",
    ".roo/mcp.json",
    ".windsurf/hooks.json",
    "opencode.json",
    "opencode.jsonc",
    // Editors' tasks, and the paths of their language servers and formatters.
    ".helix/languages.toml",
    ".idea/watcherTasks.xml",
    ".vscode/mcp.json",
    ".vscode/settings.json",
    ".vscode/tasks.json",
    ".zed/settings.json",
    ".zed/tasks.json",
];

/// Agents load or run whatever is in these, so each is guarded as a whole.
pub(crate) const PROGRAM_DIRECTORIES: &[&str] = &[
    ".claude/hooks",
    ".codex/agents",
    ".codex/hooks",
    ".codex/rules",
    ".cursor/hooks",
    ".gemini/hooks",
    ".opencode/plugin",
    ".opencode/plugins",
    ".opencode/tool",
    ".opencode/tools",
];

/// What makes a skill a plugin, with hooks and servers of its own. A `*` starts a name.
pub(crate) const PLUGIN_FILES: &[&str] = &[
    ".claude/skills/*/.claude-plugin/plugin.json",
    ".claude/skills/*/.mcp.json",
    ".claude/skills/*/hooks/hooks.json",
];

/// Text for a model, of which only the [`active_parts`] are guarded.
pub(crate) const PROMPT_FILES: &[&str] = &[
    ".claude/agents/*.md",
    ".claude/agents/*/*.md",
    ".claude/commands/*.md",
    ".claude/commands/*/*.md",
    ".claude/skills/*/SKILL.md",
    ".gemini/agents/*.md",
    ".opencode/agent/*.md",
    ".opencode/agents/*.md",
    ".opencode/command/*.md",
    ".opencode/commands/*.md",
];

/// The fields of a prompt's front matter that start programs or lift questions, in lower case and without separators.
const ACTIVE_FIELDS: &[&str] = &["allowedtools", "hooks", "mcpservers", "permission", "permissionmode"];

/// The parts of a skill, a command or a subagent by which something runs unasked. opencode takes any exclamation
/// mark before a backtick for the start of a command, and the others only one that starts a word.
pub(crate) fn active_parts(text: &str, is_opencodes: bool) -> Vec<String> {
    let mut parts = active_fields(text);
    for (start, end) in [("!`", "`"), ("```!", "```")] {
        let is_command = |(at, _): &(usize, &str)| {
            is_opencodes || end != "`" || text[..*at].chars().next_back().is_none_or(char::is_whitespace)
        };
        let command = |(at, _): (usize, &str)| Some(text[at + start.len()..].split_once(end)?.0.to_owned());
        parts.extend(text.match_indices(start).filter(is_command).filter_map(command));
    }
    parts
}

/// Each with the lines that continue it. YAML has other ways to spell a name, and a field in one of those counts too.
fn active_fields(text: &str) -> Vec<String> {
    let mut lines = text.trim_start_matches('\u{feff}').trim_start().split(['\r', '\n']);
    if !lines.next().is_some_and(|first| first.starts_with("---")) {
        return Vec::new();
    }
    let (mut fields, mut is_active) = (vec![String::new()], true);
    for line in lines.take_while(|it| it.trim_end() != "---") {
        if line.trim().is_empty() || line.starts_with('#') {
            continue;
        }
        let name =
            line.split_once(':').map(|(name, _)| name.trim_end().replace(['-', '_'], "").to_lowercase());
        let plain = name.filter(|it| it.chars().all(char::is_alphanumeric));
        if plain.is_some() || line.starts_with(['"', '\'', '{', '?', '*', '&', '!']) || line.starts_with("<<")
        {
            is_active = plain.is_none_or(|it| ACTIVE_FIELDS.contains(&it.as_str()));
            fields.push(String::new());
        }
        if let Some(field) = fields.last_mut().filter(|_| is_active) {
            field.extend([line, "\n"]);
        }
    }
    fields.retain(|it| !it.is_empty());
    fields
}
