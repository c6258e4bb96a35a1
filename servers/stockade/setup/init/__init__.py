"""The first policy of a project. It is made outside any sandbox, so it runs nothing that the project holds."""
