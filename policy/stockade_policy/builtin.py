"""The patterns that hold in every policy. They match at any depth, and above a grant too."""

HIDDEN = (
    ".env", ".env.*", "!.env.example", "!.env.sample", "!.env.template",
    "id_rsa", "id_ecdsa", "id_ed25519", ".ssh/", ".gnupg/",
    ".aws/", ".azure/", ".kube/", ".config/gcloud/", ".config/gh/", ".docker/config.json",
    ".git-credentials", ".config/git/credentials", ".netrc", ".pgpass", ".pypirc", "~/.npmrc",
    ".pg_service.conf", ".postgresql/", "stockade/role-seed", "stockade/backups/",
)  # fmt: skip

# The host later runs what these say.
PROTECTED = (
    # shells
    ".profile", ".bashrc", ".bash_profile", ".bash_login", ".bash_logout", ".bash_aliases", ".bashrc.d/",
    ".zshenv", ".zprofile", ".zshrc", ".zlogin", ".zlogout", ".kshrc", ".cshrc", ".tcshrc",
    ".config/fish/", ".envrc",
    # git
    ".gitconfig", ".config/git/", ".husky/", ".githooks/",
    # desktop sessions and user services
    ".xinitrc", ".xprofile", ".xsession", ".xsessionrc", ".pam_environment", ".config/autostart/",
    ".config/environment.d/", ".config/systemd/", ".local/share/systemd/",
    # editor tasks
    ".vscode/tasks.json", ".vscode/launch.json", ".zed/tasks.json", ".idea/runConfigurations/",
    # MCP clients
    ".mcp.json", "claude_desktop_config.json", ".claude.json", ".claude/settings*.json", ".cursor/mcp.json",
    ".vscode/mcp.json", ".config/Code/User/mcp.json", ".codex/config.toml", ".gemini/settings.json",
)  # fmt: skip
