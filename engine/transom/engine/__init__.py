"""The step loop, and the stages that it drives around the scheduler and the runner."""
