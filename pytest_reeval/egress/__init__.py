"""The host-side gateway: policy, brokering and metering."""
