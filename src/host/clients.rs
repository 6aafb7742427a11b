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
