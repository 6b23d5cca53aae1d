"""`tritensor run`, and handing the process over to a script, which `record` shares."""
