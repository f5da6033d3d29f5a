"""Every form that outlives a process: labels, the record and the status. See docs/stored-forms.md."""
