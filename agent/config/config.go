// Package config reads the agent's settings, and those of the listed providers, from
// environment variables. It also prints them.
package config

import (
	"crypto/tls"
	"log/slog"
	"net/netip"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/join"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/setting"
)

// Config holds the settings that all providers share, with the tags that package
// setting describes, and what Load derives from them.
type Config struct {
	Provider      string            `section:"Basics" env:"VKUBELET_PROVIDER" doc:"What runs the pods."`
	Kubeconfig    setting.PathList  `env:"KUBECONFIG" default:"the certificate got by joining, else the service account inside a cluster, else ~/.kube/config" allowed:"the path of a kubeconfig, or several joined by colons" doc:"The API server and the agent's credentials, used as they are. It wins over an earlier join, and cannot be set together with VKUBELET_TOKEN or VKUBELET_BOOTSTRAP_KUBECONFIG."`
	Server        setting.ServerURL `env:"VKUBELET_SERVER" default:"the kubeconfig's, or the one joined" allowed:"https://host:port or host:port" doc:"The API server's address: the one to join with a token, or one that overrides any other."`
	StateDir      setting.Path      `env:"VKUBELET_STATE_DIR" default:"systemd's STATE_DIRECTORY, else /var/lib/%[1]s for root, else %[1]s in the user's state folder" allowed:"the path of a folder" doc:"Where pods' records, volumes and logs are kept. Each agent needs its own."`
	Namespace     string            `env:"VKUBELET_NAMESPACE" default:"all" allowed:"the name of one namespace" doc:"Serve only this namespace's pods."`
	ClusterDomain setting.Domain    `env:"VKUBELET_CLUSTER_DOMAIN" envDefault:"cluster.local" allowed:"a DNS name" doc:"The domain of the cluster's Services, which ends the full name of a container or cluster pod."`

	Token               Token        `section:"Joining" env:"VKUBELET_TOKEN" secret:"true" allowed:"a bootstrap token such as abcdef.0123456789abcdef" doc:"Join the cluster at VKUBELET_SERVER with this token. It is used only while the node has no certificate that works, and is never stored, so it may expire or be removed after the join."`
	CACertHashes        CAHashes     `env:"VKUBELET_CA_CERT_HASH" allowed:"sha256: and 64 hexadecimal digits, or several such joined by commas" doc:"The hash of the cluster's certificate authority, as kubeadm prints it. A first join with a token needs it."`
	BootstrapKubeconfig setting.Path `env:"VKUBELET_BOOTSTRAP_KUBECONFIG" allowed:"the path of a kubeconfig" doc:"Join with this file's server, authority and credentials, in place of a token and a hash. It is used only while the node has no certificate that works, so it may be removed after the join."`

	NodeName          string             `section:"Node" env:"VKUBELET_NODE_NAME" alias:"DEFAULT_NODE_NAME" default:"the host's name if pods run on this host, else virtual-kubelet" allowed:"up to 63 letters, digits, hyphens and dots, with a letter or digit at each end" doc:"The Node's name. It is turned to lower case."`
	NodeCount         int                `env:"VKUBELET_NODE_COUNT" envDefault:"1" min:"1" max:"10000" doc:"How many Nodes are served, by a provider that can serve several, such as mock. Above 1, a hyphen and a number from 0 are added to the name, and the credentials must have rights to all Nodes."`
	NodeIP            netip.Addr         `env:"VKUBELET_NODE_IP" alias:"VKUBELET_POD_IP" default:"the listen address if it is a single one, else the address that reaches the API server" doc:"The address at which the API server finds this node."`
	NodeSecondIP      netip.Addr         `env:"VKUBELET_NODE_SECOND_IP" doc:"On a dual-stack host, the Node's address of the other IP family. It needs VKUBELET_NODE_IP."`
	NodeLabels        setting.Labels     `env:"VKUBELET_NODE_LABELS" allowed:"key=value pairs joined by commas" doc:"More labels. With a node's credentials, those under node-role.kubernetes.io and most others under kubernetes.io are left out, with a warning."`
	ProviderID        string             `env:"VKUBELET_PROVIDER_ID" allowed:"any text" doc:"The Node's spec.providerID, which can be set only once."`
	Zone              setting.LabelValue `env:"VKUBELET_ZONE" doc:"The label topology.kubernetes.io/zone."`
	Region            setting.LabelValue `env:"VKUBELET_REGION" doc:"The label topology.kubernetes.io/region."`
	InstanceType      setting.LabelValue `env:"VKUBELET_INSTANCE_TYPE" doc:"The label node.kubernetes.io/instance-type."`
	OS                string             `env:"VKUBELET_OS" default:"the provider's" oneof:"linux,windows,darwin" doc:"The Node's operating system. A provider whose pods run on this host accepts only the host's."`
	CPU               setting.MilliCPU   `env:"VKUBELET_CPU" default:"the provider's" min:"1m" allowed:"cores such as 4 or 0.5, or thousandths such as 500m" doc:"CPU capacity."`
	Memory            setting.Bytes      `env:"VKUBELET_MEMORY" default:"the provider's" min:"1Mi" doc:"Memory capacity."`
	Pods              int                `env:"VKUBELET_PODS" default:"the provider's" min:"1" doc:"The most pods at once."`
	ExtendedResources Resources          `env:"VKUBELET_EXTENDED_RESOURCES" allowed:"domain/name=count pairs joined by commas, such as example.com/gpu=2" doc:"More capacity that pods can request."`

	TaintKey     string             `section:"Taint" env:"VKUBELET_TAINT_KEY" alias:"VK_TAINT_KEY" envDefault:"virtual-kubelet.io/provider" allowed:"a name with an optional domain, such as example.com/name" doc:"The key of the taint that keeps pods away unless they tolerate it. It is set when the Node is created; a later mismatch gets a warning."`
	TaintValue   setting.LabelValue `env:"VKUBELET_TAINT_VALUE" default:"the provider's name" doc:"The taint's value."`
	TaintEffect  v1.TaintEffect     `env:"VKUBELET_TAINT_EFFECT" envDefault:"NoSchedule" oneof:"NoSchedule,PreferNoSchedule,NoExecute" doc:"The taint's effect."`
	DisableTaint bool               `env:"VKUBELET_DISABLE_TAINT" envDefault:"false" doc:"Register without the taint."`

	KubeletPort    int                 `section:"Listeners" env:"KUBELET_PORT" envDefault:"10250" min:"0" max:"65535" doc:"The kubelet API's port, published in the Node; 0 takes any free one. Always TLS and authenticated."`
	ListenAddress  netip.Addr          `env:"VKUBELET_LISTEN_ADDRESS" default:"all addresses" doc:"The address that the kubelet API and the admission webhook bind."`
	CertFile       setting.Path        `env:"APISERVER_CERT_LOCATION" default:"self-signed" allowed:"the path of a PEM certificate" doc:"The kubelet API's certificate. It and its key are read again when they change."`
	KeyFile        setting.Path        `env:"APISERVER_KEY_LOCATION" allowed:"the path of a PEM private key" doc:"That certificate's key."`
	ServingCertCSR bool                `env:"VKUBELET_SERVING_CERT_CSR" envDefault:"false" doc:"Get and renew the kubelet API's certificate through a CSR, which someone must approve. A self-signed one is served until then."`
	ClientCAFile   setting.Path        `env:"APISERVER_CA_CERT_LOCATION" default:"the authority that vouches for the API server" allowed:"the path of a file of PEM certificates" doc:"The authorities whose client certificates the kubelet API accepts. The file is read again when it changes."`
	MetricsAddr    setting.BindAddress `env:"VKUBELET_METRICS_ADDR" envDefault:"127.0.0.1:10255" allowed:"host:port, :port for all addresses, or off" doc:"Where /healthz, /readyz and /metrics are served over plain HTTP, with no pod data. Port 0 takes any free one."`

	PodSyncWorkers int           `section:"Pace" env:"VKUBELET_POD_SYNC_WORKERS" envDefault:"10" min:"1" max:"10000" doc:"The most provider calls at once."`
	ResyncPeriod   time.Duration `env:"VKUBELET_RESYNC_PERIOD" envDefault:"1m" min:"1s" doc:"How often, with jitter, the agent looks for work that has no pod any more, and again at pods that wait for admission."`
	StartupTimeout time.Duration `env:"VKUBELET_STARTUP_TIMEOUT" envDefault:"0" min:"0" doc:"How long start-up may wait for the API server and the Node; 0 waits for ever."`
	NodeLease      bool          `env:"VKUBELET_NODE_LEASE" envDefault:"true" doc:"Heartbeat through a Lease; false writes the Node's status every 10 seconds."`
	KubeQPS        int           `env:"VKUBELET_KUBE_QPS" envDefault:"1000" min:"1" doc:"The most requests a second to the API server. Heartbeats are not counted."`
	KubeBurst      int           `env:"VKUBELET_KUBE_BURST" envDefault:"2000" min:"1" doc:"The most requests in a burst."`

	LogLevel  LogLevel `section:"The agent's log" env:"VKUBELET_LOG_LEVEL" envDefault:"info" oneof:"trace,debug,info,warn,error" doc:"The least level logged; trace adds each request to the API server."`
	LogFormat string   `env:"VKUBELET_LOG_FORMAT" envDefault:"text" oneof:"text,json" doc:"The format of the lines on standard error."`

	ShutdownGrace time.Duration      `section:"Pods" env:"VKUBELET_SHUTDOWN_GRACE_PERIOD" envDefault:"60s" min:"0" max:"10m" doc:"The most time that pods on this host get to stop when it shuts down under systemd; 0 leaves them to systemd."`
	PodAPIServer  setting.ServerURL  `env:"VKUBELET_POD_API_SERVER" default:"the address that the agent uses; required if that is the cluster's own Service and pods run elsewhere" allowed:"https://host:port or host:port" doc:"Where pods that cannot reach Service addresses find this cluster's API server: their KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT."`
	ClusterID     setting.LabelValue `env:"VKUBELET_CLUSTER_ID" default:"the UID of the Service default/kubernetes" doc:"This cluster's identity in the ownership mark of remote objects. Objects with another are left alone, so change it only while the node has no pods."`

	StaticPodPath  setting.Path `section:"Edge" env:"VKUBELET_STATIC_POD_PATH" default:"no static pods" allowed:"the path of a folder of pod manifests, or of one such file" doc:"Where static pods are read from. They run with no API server and no credentials. Only for a provider whose pods run on this host."`
	OfflinePods    OfflinePods  `env:"VKUBELET_OFFLINE_PODS" envDefault:"tolerating" oneof:"tolerating,all,none" doc:"Which pods start again after a reboot with no API server: those that tolerate node.kubernetes.io/unreachable with no time limit, all although they may run elsewhere by then, or none."`
	OfflineSecrets bool         `env:"VKUBELET_OFFLINE_SECRETS" envDefault:"false" doc:"Keep pods' Secrets on disk for that, encrypted under the systemd credential vkubelet.offline-key."`

	LeaderElect         bool          `section:"Standbys" env:"VKUBELET_LEADER_ELECT" envDefault:"false" doc:"Of the agents with this node name, one serves the Node and the others stand by. Not for a provider whose pods run on this host."`
	LeaderNamespace     string        `env:"VKUBELET_LEADER_NAMESPACE" envDefault:"kube-system" allowed:"the name of a namespace" doc:"Where the election's Lease is, named vkubelet- and the node's name."`
	LeaderLeaseDuration time.Duration `env:"VKUBELET_LEADER_LEASE_DURATION" envDefault:"12s" min:"3s" max:"5m" doc:"How long standbys wait for a silent leader."`
	LeaderRenewDeadline time.Duration `env:"VKUBELET_LEADER_RENEW_DEADLINE" default:"two thirds of the Lease's duration" min:"1s" doc:"How long a leader that cannot renew the Lease goes on before it exits."`
	LeaderRetryPeriod   time.Duration `env:"VKUBELET_LEADER_RETRY_PERIOD" envDefault:"500ms" min:"100ms" doc:"The pause between the leader's renewals. A standby looks at the Lease after 1 to 2.2 times this."`

	Gateway           bool              `section:"Gateway" env:"VKUBELET_GATEWAY" envDefault:"false" doc:"Link to the cluster's gateway, from deploy/kubernetes/gateway.yaml. The node then needs no inbound port, and Services work to and from offloaded pods."`
	GatewayURL        setting.ServerURL `env:"VKUBELET_GATEWAY_URL" default:"through the API server" allowed:"https://host:port or host:port" doc:"A direct address of the gateway's link port. Whatever is in between must pass TLS through."`
	GatewayNamespace  string            `env:"VKUBELET_GATEWAY_NAMESPACE" envDefault:"vkubelet-gateway" allowed:"the name of a namespace" doc:"Where the gateway runs."`
	GatewayKubeletAPI bool              `env:"VKUBELET_GATEWAY_KUBELET_API" envDefault:"true" doc:"The API server reaches the kubelet API through the gateway; false keeps the direct path."`
	GatewayExports    bool              `env:"VKUBELET_GATEWAY_EXPORTS" envDefault:"true" doc:"Offloaded pods reach the exported Services; with false they reach none, and keep their backend's DNS."`
	GatewayHostPods   bool              `env:"VKUBELET_GATEWAY_HOST_PODS" envDefault:"false" doc:"Services reach the pods on this host through the gateway. Those pods then have no status.podIP, which this host's own kube-proxy and routes need."`

	FeatureGates  FeatureGates `section:"Cluster duties" env:"VKUBELET_FEATURE_GATES" default:"all off" allowed:"any of Routes=true, LoadBalancer=true and Admission=true, joined by commas" doc:"What the agent does for the whole cluster. Each gate needs the rights of its file in deploy/kubernetes."`
	AdmissionPort int          `env:"VKUBELET_ADMISSION_PORT" envDefault:"10260" min:"0" max:"65535" doc:"The port of the Admission gate's webhook, which the API server must reach; 0 takes any free one."`

	Program Program
	// Kind is the chosen provider, and ProviderSettings are its own settings. Both
	// are zero if VKUBELET_PROVIDER is wrong.
	Kind             provider.Kind
	ProviderSettings provider.Settings
	// ProviderVariables are the names of those settings.
	ProviderVariables []string
	// Loader has the variables of the agent and of every listed provider.
	Loader *setting.Loader

	// Joining is nil if the credentials are used as they are.
	Joining *join.Settings
	// Credentials is nil for a node that has yet to join.
	Credentials *kube.Credentials
	// AwaitsCredentials says that the node has static pods, and that the file with its credentials does not exist yet.
	AwaitsCredentials bool
	// ServingCert and ClientCA are what CertFile, KeyFile and ClientCAFile hold.
	ServingCert *tls.Certificate
	ClientCA    []byte

	environ map[string]string
}

// LogLevel is one of slog's levels, or trace below them.
type LogLevel slog.Level

// UnmarshalText implements encoding.TextUnmarshaler.
func (l *LogLevel) UnmarshalText(text []byte) error {
	if string(text) == "trace" {
		*l = LogLevel(slog.LevelDebug - 4)
		return nil
	}
	return (*slog.Level)(l).UnmarshalText(text)
}

func (l LogLevel) String() string {
	if slog.Level(l) < slog.LevelDebug {
		return "trace"
	}
	return strings.ToLower(slog.Level(l).String())
}

// LogJSON is the LogFormat of one JSON object a line.
const LogJSON = "json"

// Error lists every mistake in the configuration. A restart would not cure it.
type Error struct {
	// Mistakes each name the variable, its value and what is allowed.
	Mistakes []string
}

func (e *Error) Error() string {
	return "the configuration is not valid:\n  " + strings.Join(e.Mistakes, "\n  ")
}
