"""What learners share: their protocol, the job, trials, the shortlist and floors."""
