package upstream_test

import (
	"github.com/virtual-kubelet/virtual-kubelet/node"
	"github.com/virtual-kubelet/virtual-kubelet/node/nodeutil"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/agent/cli"
	"github.com/vkubelet/vkubelet/provider/upstream"
)

// cloud stands for an existing virtual-kubelet provider.
type cloud struct{ nodeutil.Provider }

// newCloud is the function that its program used to pass to nodeutil.NewNode.
func newCloud(config nodeutil.ProviderConfig) (nodeutil.Provider, node.NodeProvider, error) {
	config.Node.Status.Capacity = v1.ResourceList{v1.ResourcePods: resource.MustParse("500")}
	return cloud{}, nil, nil
}

// This is the main function of a whole node agent.
func Example() {
	cli.Main(upstream.Kind("cloud", newCloud))
}

// This provider resolves env and envFrom itself, and takes one call at a time.
func ExampleOptions_Kind() {
	cli.Main(upstream.Options{SkipDownwardAPIResolution: true, NumWorkers: 1}.Kind("cloud", newCloud))
}
