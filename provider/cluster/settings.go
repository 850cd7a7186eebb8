package cluster

import (
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/setting"
)

// Settings are the cluster provider's variables.
type Settings struct {
	Kubeconfig        setting.Path   `env:"VKUBELET_REMOTE_KUBECONFIG,required" allowed:"the path of a kubeconfig" doc:"The remote cluster, and the agent's credentials there."`
	NodeSelector      setting.Labels `env:"VKUBELET_REMOTE_NODE_SELECTOR" default:"all nodes" allowed:"key=value pairs joined by commas" doc:"Only remote nodes with these labels are used and counted."`
	AllowHostAccess   bool           `env:"VKUBELET_REMOTE_ALLOW_HOST_ACCESS" envDefault:"false" doc:"Let pods reach the remote hosts, as through hostPath, host namespaces or privileges."`
	PodsRouted        bool           `env:"VKUBELET_PODS_ROUTED" envDefault:"false" doc:"The remote pods' addresses are routed from this cluster, and none is also used here. Only then does a pod publish its address, so that Services send it traffic."`
	LoadBalancerClass string         `env:"VKUBELET_REMOTE_LOAD_BALANCER_CLASS" default:"the remote cluster's default" allowed:"a name such as example.com/internal" doc:"The loadBalancerClass of the Services that the LoadBalancer gate makes in the remote cluster. Those that exist keep theirs."`

	// Complete fills in the rest.
	remote *rest.Config
	// clusterDomain is the home cluster's, and ends a pod's full name.
	clusterDomain string
	// loadBalancers has CheckBackend check the rights to mirror Services too.
	loadBalancers bool
}

// Complete implements provider.Completer.
func (s *Settings) Complete(agent provider.AgentSettings, loader *setting.Loader) {
	s.clusterDomain = agent.ClusterDomain
	s.loadBalancers = agent.LoadBalancerGate
	if s.LoadBalancerClass != "" && len(validation.IsQualifiedName(s.LoadBalancerClass)) > 0 {
		loader.Refuse("VKUBELET_REMOTE_LOAD_BALANCER_CLASS", "no class can have this name")
	}
	if s.Kubeconfig == "" {
		return
	}
	var err error
	if s.remote, err = agent.LoadKubeconfig(string(s.Kubeconfig)); err != nil {
		loader.Refuse("VKUBELET_REMOTE_KUBECONFIG", "%w", err)
	}
}
