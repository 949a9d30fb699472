"""Complete training programs, written against gradstep's public interface."""
