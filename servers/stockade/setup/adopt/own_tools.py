"""Each client's own tools: the settings that turn some off, and what is said of the others."""

from typing import Any, NamedTuple

from stockade.setup.adopt.clients import CLAUDE_CODE, CODEX, GEMINI
from stockade.setup.adopt.documents import Keys


class Setting(NamedTuple):
    file: str  # relative to a folder in which the client starts, or absolute
    keys: Keys
    value: Any  # a list adds to the one that is there
    replaces: bool = False  # a list takes its place instead


# Unlike settings.json, this one is also read from the top of the repository when Claude Code starts further down.
CLAUDE_FILE = ".claude/settings.local.json"
CODEX_FILE = ".codex/config.toml"
GEMINI_FILE = ".gemini/settings.json"

CLAUDE_TOOLS = (
    "Bash", "PowerShell", "Monitor", "Read", "Edit", "Write", "NotebookEdit", "Glob", "Grep", "LSP",
    # These run git, or take a file's path.
    "EnterWorktree", "ExitWorktree", "Agent(isolation:worktree)", "Workflow", "Artifact",
    # These leave a prompt for later, or reach a session that has all its tools.
    "CronCreate", "CronDelete", "CronList", "ScheduleWakeup", "RemoteTrigger", "SendMessage", "ListAgents",
    "Agent(isolation:remote)",
)  # fmt: skip
GEMINI_TOOLS = (
    "run_shell_command", "list_background_processes", "read_background_output", "read_many_files", "replace", "glob",
    "grep_search",
    # By their classes: the names read_file, write_file and list_directory would turn off our tools of those names too.
    "ReadFileTool", "WriteFileTool", "LSTool",
)  # fmt: skip

CLOSING = {
    CLAUDE_CODE: [Setting(CLAUDE_FILE, ("permissions", "deny"), list(CLAUDE_TOOLS))],
    CODEX: [
        Setting(CODEX_FILE, ("sandbox_mode",), "read-only"),
        Setting(CODEX_FILE, ("features", "shell_tool"), False),
        Setting(CODEX_FILE, ("features", "unified_exec"), False),
        Setting(CODEX_FILE, ("features", "view_image"), False),
        Setting(CODEX_FILE, ("agents", "enabled"), False),  # spawn_agent can attach an image from any path
    ],
    GEMINI: [Setting(GEMINI_FILE, ("tools", "exclude"), list(GEMINI_TOOLS))],
}

# Tools come first in a line, before ", which".
OPEN = {
    CLAUDE_CODE: (
        "WebFetch and WebSearch, which reach the network",
        "Skill and Agent, which load your skills and start subagents with the same limits",
        "ToolSearch, WaitForMcpServers, McpTaskCheck, ListMcpResourcesTool, ReadMcpResourceTool and "
        "ReadMcpResourceDirTool, which only lead to servers",
        "AskUserQuestion, EnterPlanMode, ExitPlanMode, ReportFindings and TaskStop, which steer the session",
        "your own hooks and plug-ins, files that you mention with @, and what an option or your account turns on",
        "every tool, if a value in its settings is invalid: it then skips that whole file",
    ),
    CODEX: (
        "apply_patch, which must ask before it writes, but tells the model unasked whether a guessed line is in a "
        "file, even in .env",
        "web_search, which reaches the network",
        "exec, wait, tool_search, list_mcp_resources, list_mcp_resource_templates and read_mcp_resource, which only "
        "lead to other tools and servers",
        "create_goal, get_goal, update_goal, request_user_input, request_user_input_async, send_message_to_user_async, "
        "list_agent_models, curr_time and sleep, which steer the session",
        "your own hooks and plug-ins, and what an option or your account turns on, such as apps and a browser",
    ),
    GEMINI: (
        "web_fetch and google_web_search, which reach the network, your local one too",
        "activate_skill and invoke_agent, which load your skills and start subagents with the same limits",
        "list_mcp_resources and read_mcp_resource, which only lead to servers",
        "ask_user, enter_plan_mode, exit_plan_mode, update_topic and write_todos, which steer the session",
        "your own hooks and extensions, files that you mention with @, and what an option turns on",
    ),
}
