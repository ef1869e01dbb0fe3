"""What happens to a job: joining the line, holding resources, starting, stopping and ending."""
