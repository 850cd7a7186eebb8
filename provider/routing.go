package provider

// RoutingOptions are settings for a provider whose pods have addresses in another network than
// the cluster's. One that holds them in its own Settings gets their variables.
type RoutingOptions struct {
	PodsRouted bool `env:"VKUBELET_PODS_ROUTED" envDefault:"false" doc:"The addresses that pods have where they run are routed from this cluster, and none is also used here. Only then does a pod publish its address, so that Services send it traffic directly, with no need for the gateway. Under the slurm provider, only a pod on its compute node's network does."`
}
