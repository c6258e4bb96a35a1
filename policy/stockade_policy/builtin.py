"""The patterns that hold in every policy. They match at any depth, and above a grant too."""

HIDDEN = (
    ".env", ".env.*", "!.env.example", "!.env.sample", "!.env.template",
    "id_rsa", "id_ecdsa", "id_ed25519", ".ssh/", ".gnupg/",
    ".aws/", ".azure/", ".kube/", ".config/gcloud/", ".config/gh/", ".docker/config.json",
    ".git-credentials", ".config/git/credentials", ".netrc", ".pgpass", ".pypirc", "~/.npmrc",
    ".pg_service.conf", ".postgresql/", "stockade/role-seed", "stockade/backups/",
    # where editors keep copies of any file, under names that do not say of which
    ".config/Code/User/History/", ".config/Cursor/User/History/", ".vscode-server/data/User/History/",
    ".config/Code/Backups/", ".config/Cursor/Backups/", "JetBrains/*/LocalHistory/",
    ".local/state/nvim/", ".vim/undo/", ".vim/undodir/", ".vim/swap/", ".vim/backup/", ".emacs.d/backups/", ".lh/",
)  # fmt: skip

# Programs on the host later run what these files say, so writing one would be an escape from the sandbox.
PROTECTED = (
    # shells
    ".profile", ".bashrc", ".bash_profile", ".bash_login", ".bash_logout", ".bash_aliases", ".bashrc.d/",
    ".zshenv", ".zprofile", ".zshrc", ".zlogin", ".zlogout", ".kshrc", ".cshrc", ".tcshrc",
    ".config/fish/", ".envrc",
    # git
    ".gitconfig", ".config/git/", ".githooks/",
    # managers of git hooks, which read these at each commit. A new file can override the one that exists.
    "lefthook.y*ml", "lefthook.toml", "lefthook.json", "lefthook.jsonc", "lefthook-local.*",
    ".lefthook*", ".config/lefthook*",
    ".pre-commit-config.y*ml", "prek.toml",
    ".husky/", ".huskyrc*", "husky.config.*", ".config/husky/",
    ".lintstagedrc*", "lint-staged.config.*", ".nano-staged.*", ".nanostagedrc", "nano-staged.*js", "nano-staged.json",
    ".simple-git-hooks.*", "simple-git-hooks.*js", "simple-git-hooks.json",
    ".overcommit.yml", ".local-overcommit.yml", ".git-hooks/",
    "hk.pkl", "hk.local.pkl", ".hkrc.pkl", ".config/hk/", ".rusty-hook.toml", "rusty-hook.toml",
    "captainhook.json", "captainhook.config.json", "grumphp.y*ml", "grumphp.y*ml.dist", "grumphp.dist.y*ml",
    # desktop sessions and user services
    ".xinitrc", ".xprofile", ".xsession", ".xsessionrc", ".pam_environment", ".config/autostart/",
    ".config/environment.d/", ".config/systemd/", ".local/share/systemd/",
    # editors. A setting can name a program, or approve an agent's commands.
    ".vscode/settings.json", ".vscode/tasks.json", ".vscode/launch.json", ".vscode/extensions/", "*.code-workspace",
    ".vscode/c_cpp_properties.json", ".vscode/cmake-kits.json", ".theia/",
    ".vscode-insiders/extensions/", ".vscode-oss/extensions/", ".cursor/extensions/", ".windsurf/extensions/",
    ".vscode-server/", ".vscode-server-insiders/", ".cursor-server/", ".windsurf-server/",
    ".config/Code - OSS/User/", ".config/Windsurf/User/",
    ".zed/tasks.json", ".zed/debug.json", ".idea/runConfigurations/",
    ".idea/workspace.xml", ".idea/watcherTasks.xml", ".idea/startup.xml", "*.run.xml", ".kiro/hooks/",
    ".nvim.lua", ".nvimrc", ".lazy.lua", ".exrc", ".vimrc", ".lvimrc", ".dir-locals.el", ".dir-locals-2.el",
    # dev containers, which can run a command on the host and mount any folder
    ".devcontainer/", ".devcontainer.json", ".cursor/environment.json", ".cursor/worktrees.json",
    ".gitpod.y*ml", ".gitpod/automations.y*ml",
    # Copilot
    ".github/hooks/", ".github/copilot/", ".github/extensions/", ".github/mcp.json", ".github/lsp.json",
    ".github/workflows/copilot-setup-steps.y*ml", ".github/github-app.yml", ".github/copilot-desktop.yml", ".copilot/",
    # agents and skills, whose headers can hold hooks, servers and approvals
    ".github/agents/", ".github/chatmodes/", ".github/skills/", ".agents/skills/",
    ".claude/agents/", ".claude/commands/", ".claude/skills/",
    # MCP clients: their servers, hooks and plug-ins
    ".mcp.json", "claude_desktop_config.json", ".claude.json", ".claude/settings*.json", ".claude/hooks/",
    ".cursor/mcp.json", ".cursor/hooks.json", ".cursor/hooks/", ".cursor/cli.json", ".config/Cursor/User/",
    ".vscode/mcp.json", ".config/Code/User/mcp.json", ".config/Code/User/settings.json",
    ".config/Code/User/tasks.json", ".config/Code/User/profiles/", ".config/Code - Insiders/User/",
    ".config/VSCodium/User/",
    ".codex/config.toml", ".codex/hooks.json", ".gemini/settings.json", ".gemini/extensions/",
    ".zed/settings.json", ".config/zed/", "mcp_config.json", ".windsurf/hooks.json", ".codeium/windsurf/hooks.json",
    "opencode.json", "opencode.jsonc", ".opencode/plugin*/", ".opencode/tool*/", ".config/opencode/",
    ".roo/mcp.json", ".kilocode/mcp.json", ".kiro/settings/mcp.json", ".amazonq/mcp.json", ".continue/mcpServers/",
    "mcp_settings.json", "cline_mcp_settings.json",
)  # fmt: skip

# Packages ship files with such names too, and nobody keeps personal ones among them. So HIDDEN and PROTECTED do not
# apply inside these folders.
DEPENDENCY_FOLDERS = ("node_modules", "site-packages")

# A variable that moves one of these folders, and the folder's usual name in the home directory.
MOVABLE = {
    "XDG_CONFIG_HOME": ".config",
    "CODEX_HOME": ".codex",
    "CLAUDE_CONFIG_DIR": ".claude",
    "COPILOT_HOME": ".copilot",
}

# The name prefix of Stockade's own folders in a write grant. They hold files on their way into or out of the grant.
TRANSIT = ".stockade-transit-"
