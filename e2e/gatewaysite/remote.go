package gatewaysite

import (
	"context"
	"os"
	"path/filepath"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
)

const (
	// RemoteNode is the name of the remote cluster's one node, a container node.
	RemoteNode = "remote"
	// RemoteIP is its address, and that of the remote API server.
	RemoteIP = "198.51.100.50"
	// RemoteNetns is the path of their network namespace.
	RemoteNetns = "/run/netns/" + RemoteNode
)

// Remote is the remote cluster, with deploy/kubernetes/remote.yaml and remote-gateway.yaml applied.
type Remote struct {
	Cluster *controlplane.ControlPlane
	// AgentEnv makes an agent run its pods there. One behind a NAT needs Allow(RemoteIP, "6443").
	AgentEnv []string
}

// StartRemote returns once the remote cluster takes pods.
func (s *Site) StartRemote(ctx context.Context) (*Remote, error) {
	err := s.remoteCluster.do(ctx, s.startRemote)
	return s.remote, err
}

func (s *Site) startRemote(ctx context.Context) error {
	if err := runScript(remoteScript, "name="+RemoteNode, "ip="+RemoteIP, "pods="+PodCIDR); err != nil {
		return err
	}
	cluster, err := controlplane.Start(ctx, controlplane.Options{
		Tools: s.programs.controlPlane, Dir: filepath.Join(s.Dir, "remote-cluster"), IP: RemoteIP, Netns: RemoteNetns,
		APIServerFlags: []string{"--endpoint-reconciler-type=lease"},
	})
	if err != nil {
		return err
	}
	host := clusterHost{site: s, cluster: cluster, name: RemoteNode, ip: RemoteIP, netns: RemoteNetns, dir: filepath.Join(s.Dir, RemoteNode)}
	if err := host.start(ctx); err != nil {
		return err
	}
	credentials, err := cluster.InstallRemote(ctx, s.manifest("remote.yaml"))
	if err != nil {
		return err
	}
	manifest, err := os.ReadFile(s.manifest("remote-gateway.yaml"))
	if err != nil {
		return err
	}
	if err := s.apply(ctx, cluster, string(manifest)); err != nil {
		return err
	}
	kubeconfig := host.path("provider.kubeconfig")
	s.remote = &Remote{Cluster: cluster, AgentEnv: []string{
		"VKUBELET_PROVIDER=cluster", "VKUBELET_REMOTE_KUBECONFIG=" + kubeconfig, "VKUBELET_REMOTE_RELAY_IMAGE=" + Vkubelet,
	}}
	if err := controlplane.WriteKubeconfig(kubeconfig, credentials); err != nil {
		return err
	}
	return s.PushVkubelet(ctx)
}
