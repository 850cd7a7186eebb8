package doctor

import (
	"context"

	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/kube"
)

func (d *doctor) clientOptions() kube.ClientOptions {
	return kube.ClientOptions{Version: d.Version, QPS: -1}
}

func (d *doctor) connect(ctx context.Context, creds *kube.Credentials) *apiServer {
	return examine(ctx, d, checkServer, func(ctx context.Context) (*apiServer, findings) {
		return connect(ctx, creds, d.clientOptions())
	})
}

// checkCluster goes as far as each step allows, and names the steps that are left.
func (d *doctor) checkCluster(ctx context.Context) {
	left := []checkName{checkServer, checkCredentials, checkPermission, checkNode, checkReach}
	config := d.config
	d.checkKeyFiles(ctx)
	if d.skipIfWrong([]string{"KUBECONFIG", "VKUBELET_SERVER"}, left...) {
		return
	}
	if config.Credentials == nil {
		d.checkFirstJoin(ctx)
		d.skip("the node has to join first", left[2:]...)
		return
	}

	cluster := d.connect(ctx, config.Credentials)
	if cluster == nil {
		d.report(judgeExpiry(config.Credentials, nil, d.renewal()))
		d.skip("the API server has to be reached first", left[1:]...)
		return
	}
	if d.skipIfWrong([]string{"VKUBELET_NODE_NAME"}, left[1:]...) {
		return
	}
	who := d.identify(ctx, cluster)
	if who == nil {
		d.skip("the credentials have to work first", left[2:]...)
		return
	}
	if !d.skipIfWrong([]string{"VKUBELET_NAMESPACE"}, checkPermission) {
		d.run(ctx, checkPermission, func(ctx context.Context) findings {
			return cluster.judgePermissions(ctx, *who, config)
		})
	}
	if config.Joining != nil {
		d.checkRequest(ctx, cluster, *who, certificatesv1.KubeAPIServerClientKubeletSignerName)
	}
	if config.ServingCertCSR {
		d.checkRequest(ctx, cluster, *who, certificatesv1.KubeletServingSignerName)
	}
	if !d.skipIfWrong([]string{"VKUBELET_PROVIDER", "VKUBELET_STATE_DIR", "VKUBELET_NODE_IP", "VKUBELET_LISTEN_ADDRESS"}, left[3:]...) {
		d.checkNode(ctx, cluster)
		d.checkGates(ctx, cluster)
	}
}

func (d *doctor) checkRequest(ctx context.Context, cluster *apiServer, who identity, signer string) {
	d.run(ctx, checkCSR, func(ctx context.Context) findings {
		return cluster.judgeCSR(ctx, who, d.config.NodeName, signer)
	})
}

func (d *doctor) checkKeyFiles(ctx context.Context) {
	const check checkName = "key files"
	config := d.config
	d.run(ctx, check, func(context.Context) (found findings) {
		for _, path := range config.PublicSecrets() {
			found = append(found, check.Warn("%s is readable by everyone", path).Fix("chmod 600 %s", path))
		}
		if pair := config.ServingCert; pair != nil && pair.Leaf != nil {
			found = append(found, judgeLifetime(checkServing, string(config.CertFile), pair.Leaf.NotBefore, pair.Leaf.NotAfter,
				"replace it and its key; the agent reads them again by itself"))
		}
		return found
	})
}

func (d *doctor) checkNode(ctx context.Context, cluster *apiServer) {
	if d.state == nil {
		d.skip(stateFirst, checkNode, checkReach)
		return
	}
	config := d.config
	settings := config.NodeSettings()
	settings.Name = config.NodeNames()[0]
	if !settings.IP.IsValid() {
		settings.IP = cluster.localIP
	}
	settings.AgentID = config.AgentID(d.state.AgentID, settings.IP)

	served := examine(ctx, d, checkNode, func(ctx context.Context) (*v1.Node, findings) {
		return cluster.judgeNode(ctx, settings, d.agentRuns())
	})
	if served == nil {
		d.skip("this agent has to be serving the Node first", checkReach)
		return
	}
	endpoint := kubeletEndpoint{Node: served, Namespace: config.Namespace, ClusterCA: config.Credentials.CA, ClientCA: config.ClientCA}
	if config.ClientCAFile == "" {
		endpoint.ClientCA = config.Credentials.CA
	}
	d.run(ctx, checkReach, func(ctx context.Context) findings { return cluster.judgeReach(ctx, endpoint) })
}
