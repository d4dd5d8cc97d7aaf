mod behaviour;
mod hit_rates;
mod invariants;
mod replay;
mod workloads;
