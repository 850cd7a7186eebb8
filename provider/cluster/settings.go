package cluster

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"unicode"

	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/balancer"
	"github.com/vkubelet/vkubelet/provider/cluster/exports"
	"github.com/vkubelet/vkubelet/provider/cluster/relay"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
	"github.com/vkubelet/vkubelet/provider/setting"
)

// Kind declares the cluster provider.
func Kind() provider.Kind {
	return provider.Kind{
		Name:         "cluster",
		Summary:      "runs each pod as a pod of another Kubernetes cluster",
		Capabilities: provider.Capabilities{LoadBalancers: true, NeedsClusterID: true},
		Commands:     []provider.Command{relay.Command()},
		Settings:     func() provider.Settings { return new(Settings) },
	}
}

// Settings are the cluster provider's variables.
type Settings struct {
	Kubeconfig        setting.Path   `env:"VKUBELET_REMOTE_KUBECONFIG,required" allowed:"the path of a kubeconfig" doc:"The remote cluster, and the agent's credentials there."`
	NodeSelector      setting.Labels `env:"VKUBELET_REMOTE_NODE_SELECTOR" default:"all nodes" allowed:"key=value pairs joined by commas" doc:"Only remote nodes with these labels are used and counted."`
	AllowHostAccess   bool           `env:"VKUBELET_REMOTE_ALLOW_HOST_ACCESS" envDefault:"false" doc:"Let pods reach the remote hosts, as through hostPath, host namespaces or privileges."`
	LoadBalancerClass string         `env:"VKUBELET_REMOTE_LOAD_BALANCER_CLASS" default:"the remote cluster's default" allowed:"a name such as example.com/internal" doc:"The loadBalancerClass of the Services that the LoadBalancer gate makes in the remote cluster. Those that exist keep theirs."`
	RelayImage        string         `env:"VKUBELET_REMOTE_RELAY_IMAGE" default:"ghcr.io/vkubelet/vkubelet at the agent's release, or else latest" allowed:"an image whose entrypoint is this program" doc:"The image of the relay, through which remote pods reach exported Services with VKUBELET_GATEWAY."`

	provider.RoutingOptions `section:"The cluster and slurm providers"`

	// Complete fills in the rest.
	remote *rest.Config
	// clusterDomain is the home cluster's, and is the suffix of a pod's FQDN.
	clusterDomain string
	// loadBalancers has CheckBackend check the rights to mirror Services too.
	loadBalancers bool
	// gateway says that the node links to the gateway, and exports that it has a relay.
	gateway, exports bool
	nodeName         string
}

// Complete implements provider.Completer.
func (s *Settings) Complete(agent provider.AgentSettings, loader *setting.Loader) {
	s.clusterDomain = agent.ClusterDomain
	s.loadBalancers = agent.LoadBalancerGate
	s.gateway, s.exports, s.nodeName = agent.Gateway, agent.Exports, agent.NodeName
	s.RelayImage = cmp.Or(s.RelayImage, exports.DefaultImage(agent.Version))
	if strings.ContainsFunc(s.RelayImage, unicode.IsSpace) {
		loader.Refuse("VKUBELET_REMOTE_RELAY_IMAGE", "no image has a space in its name")
	}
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

const namespaceRole = "vkubelet-remote-namespace"

func podRights() remoteapi.Rights {
	return remoteapi.Rights{
		Cluster: []rbacv1.PolicyRule{
			remoteapi.Rule("", "nodes", "list watch"),
			remoteapi.Rule("", "pods", "get list watch"),
			remoteapi.Rule(metricsGroup, "pods", "list"),
			remoteapi.Rule("", "namespaces", "get list watch create"),
		},
		Namespaced: []rbacv1.PolicyRule{
			remoteapi.Rule("", "pods", "create patch delete"),
			remoteapi.Rule("", "pods/ephemeralcontainers pods/resize", "patch"),
			remoteapi.Rule("", "pods/log", "get"),
			remoteapi.Rule("", "pods/exec pods/attach pods/portforward", "get create"),
			remoteapi.Rule("", "configmaps secrets", "get list watch create update delete"),
			remoteapi.Rule("", "events", "list watch"),
		},
		Role:   namespaceRole,
		Remedy: "apply deploy/kubernetes/remote.yaml to the remote cluster, and use its ServiceAccount",
	}
}

// CheckBackend checks that the remote cluster answers, and grants all that the provider needs. It changes nothing.
func (s *Settings) CheckBackend(ctx context.Context) error {
	client, err := remoteapi.NewClient(s.remote)
	if err != nil {
		return err
	}
	defer client.CloseConnections()
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()

	needs := []remoteapi.Rights{podRights()}
	if s.loadBalancers {
		needs = append(needs, balancer.Rights())
	}
	if s.exports {
		needs = append(needs, exports.Rights())
	}
	var faults []error
	for _, needed := range needs {
		missing, err := client.MissingRights(ctx, needed)
		if apierrors.IsUnauthorized(err) {
			return fmt.Errorf("the remote cluster at %s refuses the credentials: %w", client.Config.Host,
				provider.Fix("renew those in VKUBELET_REMOTE_KUBECONFIG"))
		} else if err != nil {
			return fmt.Errorf("cannot reach the remote cluster at %s: %w: %w", client.Config.Host, err,
				provider.Fix("check VKUBELET_REMOTE_KUBECONFIG and the network"))
		}
		for _, right := range missing {
			faults = append(faults, fmt.Errorf("%s: %w", right, provider.Fix(needed.Remedy)))
		}
	}
	if len(faults) == 0 {
		return nil
	}
	return &provider.Problems{Summary: "the remote cluster does not grant all that is needed", List: faults}
}

// Inspect implements provider.Inspector.
func (s *Settings) Inspect(ctx context.Context) []provider.Finding {
	if !s.exports {
		return nil
	}
	client, err := remoteapi.NewClient(s.remote)
	if err != nil {
		return nil // CheckBackend has reported it
	}
	defer client.CloseConnections()
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return exports.Inspect(ctx, client, s.nodeName, s.RelayImage)
}
