"""What the operating system provides: free memory, CPU quotas, huge pages and threads."""
