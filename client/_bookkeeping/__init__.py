"""What an app records beside its sessions: holds, crash markers, and reports for people."""
