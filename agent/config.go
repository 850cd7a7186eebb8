// Package agent is the node agent: its configuration, and the order in which its
// parts start and stop.
package agent

import (
	"crypto/tls"
	"net/netip"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/join"
)

// Config holds every setting. LoadConfig makes one, and docs/configuration.md and
// deploy/vkubelet.env are made from its tags:
//
//	env, alias   the variable, and another name for it
//	envDefault   the default, or
//	default      a description of it, where it depends on something
//	oneof        the keywords allowed, in any letter case, or
//	min, max     the range allowed, or
//	allowed      a description of what is; some types bring their own
//	doc          the meaning
//	secret       set if the value is never shown
//	section      the heading of this field and those after it
type Config struct {
	Provider      ProviderName `section:"Basics" env:"VKUBELET_PROVIDER" default:"required" oneof:"container,process,cluster,plugin,mock" doc:"What runs the pods."`
	Kubeconfig    PathList     `env:"KUBECONFIG" default:"the certificate got by joining, else the service account inside a cluster, else ~/.kube/config" allowed:"the path of a kubeconfig, or several joined by colons" doc:"The API server and the agent's credentials, used as they are. It wins over an earlier join, and cannot be set together with VKUBELET_TOKEN or VKUBELET_BOOTSTRAP_KUBECONFIG."`
	Server        ServerURL    `env:"VKUBELET_SERVER" default:"the kubeconfig's, or the one joined" allowed:"https://host:port or host:port" doc:"The API server's address: the one to join with a token, or one that overrides any other."`
	StateDir      Path         `env:"VKUBELET_STATE_DIR" default:"systemd's STATE_DIRECTORY, else /var/lib/vkubelet for root, else vkubelet in the user's state folder" allowed:"the path of a folder" doc:"Where pods' records, volumes and logs are kept. Each agent needs its own."`
	Namespace     string       `env:"VKUBELET_NAMESPACE" default:"all" allowed:"the name of one namespace" doc:"Serve only this namespace's pods."`
	ClusterDomain Domain       `env:"VKUBELET_CLUSTER_DOMAIN" envDefault:"cluster.local" allowed:"a DNS name" doc:"The domain of the cluster's Services, which ends the full name of a container or cluster pod."`

	Token               Token    `section:"Joining" env:"VKUBELET_TOKEN" secret:"true" allowed:"a bootstrap token such as abcdef.0123456789abcdef" doc:"Join the cluster at VKUBELET_SERVER with this token. It is used only while the node has no certificate that works, and is never stored, so it may expire or be removed after the join."`
	CACertHashes        CAHashes `env:"VKUBELET_CA_CERT_HASH" allowed:"sha256: and 64 hexadecimal digits, or several such joined by commas" doc:"The hash of the cluster's certificate authority, as kubeadm prints it. A first join with a token needs it."`
	BootstrapKubeconfig Path     `env:"VKUBELET_BOOTSTRAP_KUBECONFIG" allowed:"the path of a kubeconfig" doc:"Join with this file's server, authority and credentials, in place of a token and a hash. It is used only while the node has no certificate that works, so it may be removed after the join."`

	NodeName          string     `section:"Node" env:"VKUBELET_NODE_NAME" alias:"DEFAULT_NODE_NAME" default:"the host's name for container and process, else virtual-kubelet" allowed:"up to 63 letters, digits, hyphens and dots, with a letter or digit at each end" doc:"The Node's name. It is turned to lower case."`
	NodeCount         int        `env:"VKUBELET_NODE_COUNT" envDefault:"1" min:"1" max:"10000" doc:"How many Nodes the mock provider serves. Above 1, a hyphen and a number from 0 are added to the name, and the credentials must have rights to all Nodes."`
	NodeIP            netip.Addr `env:"VKUBELET_NODE_IP" alias:"VKUBELET_POD_IP" default:"the listen address if it is a single one, else the address that reaches the API server" doc:"The address at which the API server finds this node."`
	NodeSecondIP      netip.Addr `env:"VKUBELET_NODE_SECOND_IP" doc:"On a dual-stack host, the Node's address of the other IP family. It needs VKUBELET_NODE_IP."`
	NodeLabels        Labels     `env:"VKUBELET_NODE_LABELS" allowed:"key=value pairs joined by commas" doc:"More labels. With a node's credentials, those under node-role.kubernetes.io and most others under kubernetes.io are left out, with a warning."`
	ProviderID        string     `env:"VKUBELET_PROVIDER_ID" allowed:"any text" doc:"The Node's spec.providerID, which can be set only once."`
	Zone              LabelValue `env:"VKUBELET_ZONE" doc:"The label topology.kubernetes.io/zone."`
	Region            LabelValue `env:"VKUBELET_REGION" doc:"The label topology.kubernetes.io/region."`
	InstanceType      LabelValue `env:"VKUBELET_INSTANCE_TYPE" doc:"The label node.kubernetes.io/instance-type."`
	OS                string     `env:"VKUBELET_OS" default:"the provider's" oneof:"linux,windows,darwin" doc:"The Node's operating system. The container and process providers accept only the host's."`
	CPU               MilliCPU   `env:"VKUBELET_CPU" default:"the provider's" min:"1m" allowed:"cores such as 4 or 0.5, or thousandths such as 500m" doc:"CPU capacity."`
	Memory            Bytes      `env:"VKUBELET_MEMORY" default:"the provider's" min:"1Mi" doc:"Memory capacity."`
	Pods              int        `env:"VKUBELET_PODS" default:"the provider's" min:"1" doc:"The most pods at once."`
	ExtendedResources Resources  `env:"VKUBELET_EXTENDED_RESOURCES" allowed:"domain/name=count pairs joined by commas, such as example.com/gpu=2" doc:"More capacity that pods can request."`

	TaintKey     string         `section:"Taint" env:"VKUBELET_TAINT_KEY" alias:"VK_TAINT_KEY" envDefault:"virtual-kubelet.io/provider" allowed:"a name with an optional domain, such as example.com/name" doc:"The key of the taint that keeps pods away unless they tolerate it. It is set when the Node is created; a later mismatch gets a warning."`
	TaintValue   LabelValue     `env:"VKUBELET_TAINT_VALUE" default:"the provider's name" doc:"The taint's value."`
	TaintEffect  v1.TaintEffect `env:"VKUBELET_TAINT_EFFECT" envDefault:"NoSchedule" oneof:"NoSchedule,PreferNoSchedule,NoExecute" doc:"The taint's effect."`
	DisableTaint bool           `env:"VKUBELET_DISABLE_TAINT" envDefault:"false" doc:"Register without the taint."`

	KubeletPort    int         `section:"Listeners" env:"KUBELET_PORT" envDefault:"10250" min:"0" max:"65535" doc:"The kubelet API's port, published in the Node; 0 takes any free one. Always TLS and authenticated."`
	ListenAddress  netip.Addr  `env:"VKUBELET_LISTEN_ADDRESS" default:"all addresses" doc:"The address that the kubelet API and the admission webhook bind."`
	CertFile       Path        `env:"APISERVER_CERT_LOCATION" default:"self-signed" allowed:"the path of a PEM certificate" doc:"The kubelet API's certificate. It and its key are read again when they change."`
	KeyFile        Path        `env:"APISERVER_KEY_LOCATION" allowed:"the path of a PEM private key" doc:"That certificate's key."`
	ServingCertCSR bool        `env:"VKUBELET_SERVING_CERT_CSR" envDefault:"false" doc:"Get and renew the kubelet API's certificate through a CSR, which someone must approve. A self-signed one is served until then."`
	ClientCAFile   Path        `env:"APISERVER_CA_CERT_LOCATION" default:"the authority that vouches for the API server" allowed:"the path of a file of PEM certificates" doc:"The authorities whose client certificates the kubelet API accepts. The file is read again when it changes."`
	MetricsAddr    BindAddress `env:"VKUBELET_METRICS_ADDR" envDefault:"127.0.0.1:10255" allowed:"host:port, :port for all addresses, or off" doc:"Where /healthz, /readyz and /metrics are served over plain HTTP, with no pod data. Port 0 takes any free one."`

	PodSyncWorkers int           `section:"Pace" env:"VKUBELET_POD_SYNC_WORKERS" envDefault:"10" min:"1" max:"10000" doc:"The most provider calls at once."`
	ResyncPeriod   time.Duration `env:"VKUBELET_RESYNC_PERIOD" envDefault:"1m" min:"1s" doc:"How often, with jitter, the agent looks for work that has no pod any more, and again at pods that wait for admission."`
	StartupTimeout time.Duration `env:"VKUBELET_STARTUP_TIMEOUT" envDefault:"0" min:"0" doc:"How long start-up may wait for the API server and the Node; 0 waits for ever."`
	NodeLease      bool          `env:"VKUBELET_NODE_LEASE" envDefault:"true" doc:"Heartbeat through a Lease; false writes the Node's status every 10 seconds."`
	KubeQPS        int           `env:"VKUBELET_KUBE_QPS" envDefault:"1000" min:"1" doc:"The most requests a second to the API server. Heartbeats are not counted."`
	KubeBurst      int           `env:"VKUBELET_KUBE_BURST" envDefault:"2000" min:"1" doc:"The most requests in a burst."`

	LogLevel  LogLevel  `section:"The agent's log" env:"VKUBELET_LOG_LEVEL" envDefault:"info" oneof:"trace,debug,info,warn,error" doc:"The least level logged; trace adds each request to the API server."`
	LogFormat LogFormat `env:"VKUBELET_LOG_FORMAT" envDefault:"text" oneof:"text,json" doc:"The format of the lines on standard error."`

	PodLogMaxSize     Bytes         `section:"The container and process providers" env:"VKUBELET_POD_LOG_MAX_SIZE" envDefault:"10Mi" min:"1Ki" doc:"The size at which a container's log file is rotated."`
	PodLogMaxFiles    int           `env:"VKUBELET_POD_LOG_MAX_FILES" envDefault:"5" min:"2" doc:"The most log files kept for one run of a container."`
	MaxRestartBackOff time.Duration `env:"VKUBELET_MAX_RESTART_BACKOFF" envDefault:"5m" min:"1s" max:"5m" doc:"The longest wait in CrashLoopBackOff."`
	PodMaxPIDs        int           `env:"VKUBELET_POD_MAX_PIDS" envDefault:"4096" min:"0" doc:"The most processes and threads in one pod; 0 sets no limit. The process provider applies it where pods have cgroups."`
	StartKeeper       bool          `env:"VKUBELET_START_KEEPER" envDefault:"true" doc:"Start the keeper, which holds the pods, if it is not running; false leaves the keeper to its own systemd unit, and is what vkubelet.service sets."`
	ShutdownGrace     time.Duration `env:"VKUBELET_SHUTDOWN_GRACE_PERIOD" envDefault:"60s" min:"0" max:"10m" doc:"The most time that pods get to stop when the host shuts down under systemd; 0 leaves them to systemd."`

	OCIRuntime    string  `section:"The container provider" env:"VKUBELET_OCI_RUNTIME" default:"crun, else runc, from PATH; runc where the cgroup layout is hybrid" allowed:"the name or path of a program" doc:"The OCI runtime that starts containers."`
	PodLogDir     Path    `env:"VKUBELET_POD_LOG_DIR" envDefault:"/var/log/pods" allowed:"the path of a folder" doc:"Where containers' logs are kept, in the kubelet's layout. Links to them go in the folder named containers beside it."`
	SeccompDir    Path    `env:"VKUBELET_SECCOMP_DIR" envDefault:"/var/lib/kubelet/seccomp" allowed:"the path of a folder" doc:"Where seccomp profiles of type Localhost are found."`
	UnsafeSysctls Sysctls `env:"VKUBELET_ALLOWED_UNSAFE_SYSCTLS" allowed:"names joined by commas, each of which may end in *, such as net.core.somaxconn,kernel.msg*" doc:"The sysctls that pods may set besides the safe ones. Each must belong to a pod's network or IPC namespace."`

	PodNetwork PodNetwork `section:"The container provider's network" env:"VKUBELET_POD_NETWORK" envDefault:"cni" oneof:"cni,bridge" doc:"cni waits for the cluster's network add-on, and runs only host-network pods until then; bridge makes a network of its own on the Node's pod CIDR."`
	CNIBinDirs PathList   `env:"VKUBELET_CNI_BIN_DIR" default:"/opt/cni/bin, /usr/lib/cni and /usr/libexec/cni" allowed:"the path of a folder, or several joined by colons" doc:"Where the CNI plugins are."`
	CNIConfDir Path       `env:"VKUBELET_CNI_CONF_DIR" envDefault:"/etc/cni/net.d" allowed:"the path of a folder" doc:"Where the network add-on puts its configuration."`
	ClusterDNS Addresses  `env:"VKUBELET_CLUSTER_DNS" default:"the addresses of the Service kube-dns in kube-system, or else of the one there with the label k8s-app=kube-dns" allowed:"IPv4 or IPv6 addresses joined by commas" doc:"The name servers of pods with the ClusterFirst DNS policy."`
	ResolvConf Path       `env:"VKUBELET_RESOLV_CONF" default:"/etc/resolv.conf, or systemd-resolved's list of servers where that names only its stub" allowed:"the path of a file" doc:"The host's resolver settings, which pods inherit."`

	DockerConfig        Path       `section:"The container provider's images" env:"VKUBELET_DOCKER_CONFIG" default:"config.json in DOCKER_CONFIG, else in ~/.docker" allowed:"the path of a Docker config file" doc:"Registry credentials for every pod, besides its own imagePullSecrets."`
	RegistryCAFile      Path       `env:"VKUBELET_REGISTRY_CA" allowed:"the path of a file of PEM certificates" doc:"Authorities trusted for registries, besides the host's."`
	RegistryMirrors     Mirrors    `env:"VKUBELET_REGISTRY_MIRRORS" allowed:"registry=URL pairs joined by commas, such as docker.io=https://mirror.example.com" doc:"Mirrors to try, in order, before a registry. Name a registry again to give it another."`
	PlainHTTPRegistries Registries `env:"VKUBELET_PLAIN_HTTP_REGISTRIES" allowed:"host or host:port, joined by commas" doc:"Registries that may be reached without TLS, as those on loopback always may."`
	ImageMaxSize        Bytes      `env:"VKUBELET_IMAGE_MAX_SIZE" envDefault:"100Gi" min:"0" doc:"The largest image that is pulled, both as downloaded and unpacked; 0 sets no limit."`

	ReservedCPU        MilliCPU      `section:"The container provider's resources" env:"VKUBELET_RESERVED_CPU" envDefault:"100m" allowed:"cores such as 1 or 0.5, thousandths such as 500m, or 0" doc:"CPU kept for the host, and left out of the Node's allocatable."`
	ReservedMemory     Bytes         `env:"VKUBELET_RESERVED_MEMORY" envDefault:"128Mi" min:"0" doc:"Memory kept for the host, and left out of the Node's allocatable."`
	EvictionMemory     Bytes         `env:"VKUBELET_EVICTION_MEMORY" envDefault:"100Mi" min:"0" doc:"With less memory available, the Node has MemoryPressure and pods are evicted; 0 turns this off."`
	EvictionDisk       DiskShare     `env:"VKUBELET_EVICTION_DISK" envDefault:"10%" allowed:"a whole percentage below 100%, or a size such as 2Gi" doc:"With less free on the state directory's disk, the Node has DiskPressure; unused images and ended containers' logs are removed, and then pods are evicted. Image pulls stay above it. 0 turns this off."`
	EvictionTransition time.Duration `env:"VKUBELET_EVICTION_TRANSITION" envDefault:"5m" min:"0" doc:"How long a pressure condition stays after the shortage has ended."`

	ProcessUIDs           UIDRange   `section:"The process provider" env:"VKUBELET_PROCESS_UID_RANGE" envDefault:"1900000000-1900065535" allowed:"first-last, within 1-2147483647" doc:"Under a root agent, each pod runs as one of these users. Nothing else on the host may use them."`
	ProcessAllowRunAsUser bool       `env:"VKUBELET_PROCESS_ALLOW_RUN_AS_USER" envDefault:"false" doc:"Let pods choose their user, root included, through securityContext."`
	ProcessPath           SearchPath `env:"VKUBELET_PROCESS_PATH" default:"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin, after /opt/homebrew/bin on macOS" allowed:"absolute paths joined by colons" doc:"The PATH of containers that set none."`
	AllowedHostPaths      FolderList `env:"VKUBELET_ALLOWED_HOST_PATHS" allowed:"the paths of folders, joined by commas or colons" doc:"A hostPath volume must lie in one of these. Any pod may then read and write there, as far as its user can."`
	ProcessReadablePaths  FolderList `env:"VKUBELET_PROCESS_READABLE_PATHS" allowed:"the paths of folders, joined by commas or colons" doc:"What confined pods may read although it would be hidden from them, such as ~/.pyenv. The agent's own files stay hidden."`
	ProcessUnconfined     bool       `env:"VKUBELET_PROCESS_UNCONFINED" envDefault:"false" doc:"Let the pods of an agent that is not root do all that its user can, which includes reading the node's key and each other's Secrets."`

	PodAPIServer ServerURL `section:"The cluster and plugin providers" env:"VKUBELET_POD_API_SERVER" default:"the address that the agent uses; required if that is the cluster's own Service" allowed:"https://host:port or host:port" doc:"Where pods that cannot reach Service addresses find this cluster's API server: their KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT. The process provider uses it too."`

	RemoteKubeconfig      Path       `section:"The cluster provider" env:"VKUBELET_REMOTE_KUBECONFIG" default:"required" allowed:"the path of a kubeconfig" doc:"The remote cluster, and the agent's credentials there."`
	RemoteNodeSelector    Labels     `env:"VKUBELET_REMOTE_NODE_SELECTOR" default:"all nodes" allowed:"key=value pairs joined by commas" doc:"Only remote nodes with these labels are used and counted."`
	RemoteAllowHostAccess bool       `env:"VKUBELET_REMOTE_ALLOW_HOST_ACCESS" envDefault:"false" doc:"Let pods reach the remote hosts, as through hostPath, host namespaces or privileges."`
	PodsRouted            bool       `env:"VKUBELET_PODS_ROUTED" envDefault:"false" doc:"The remote pods' addresses are routed from this cluster, and none is also used here. Only then does a pod publish its address, so that Services send it traffic."`
	RemoteBalancerClass   string     `env:"VKUBELET_REMOTE_LOAD_BALANCER_CLASS" default:"the remote cluster's default" allowed:"a name such as example.com/internal" doc:"The loadBalancerClass of the Services that the LoadBalancer gate makes in the remote cluster. Those that exist keep theirs."`
	ClusterID             LabelValue `env:"VKUBELET_CLUSTER_ID" default:"the UID of the Service default/kubernetes" doc:"This cluster's identity in the ownership mark of remote objects. Objects with another are left alone, so change it only while the node has no pods."`

	PluginURL          PluginURL     `section:"The plugin provider" env:"VKUBELET_PLUGIN_URL" default:"required" allowed:"unix:///path, http://host:port or https://host:port" doc:"Where the plugin listens."`
	PluginDialect      string        `env:"VKUBELET_PLUGIN_DIALECT" default:"interLink's two are recognised; another gets pods in a cautious form" oneof:"slurm,kubernetes,plain" doc:"Which plugin this is: one of interLink's two, or one that takes a pod as it is written."`
	PluginCAFile       Path          `env:"VKUBELET_PLUGIN_CA" default:"the host's" allowed:"the path of a file of PEM certificates" doc:"The authorities that vouch for the plugin."`
	PluginCertFile     Path          `env:"VKUBELET_PLUGIN_CERT" allowed:"the path of a PEM certificate" doc:"The agent's client certificate. It and its key are read for each new connection."`
	PluginKeyFile      Path          `env:"VKUBELET_PLUGIN_KEY" allowed:"the path of a PEM private key" doc:"That certificate's key."`
	PluginTokenFile    Path          `env:"VKUBELET_PLUGIN_TOKEN_FILE" allowed:"the path of a file that holds one token" doc:"A bearer token for the plugin, read for each request."`
	PluginPlainSecrets bool          `env:"VKUBELET_PLUGIN_ALLOW_PLAIN_SECRETS" envDefault:"false" doc:"Send Secrets and tokens over plain HTTP to an address other than loopback."`
	PluginPollPeriod   time.Duration `env:"VKUBELET_PLUGIN_POLL_PERIOD" envDefault:"5s" min:"10ms" max:"10m" doc:"How often the plugin is asked about all unfinished pods, in one request."`
	PluginTimeout      time.Duration `env:"VKUBELET_PLUGIN_TIMEOUT" envDefault:"60s" min:"100ms" max:"1h" doc:"The time limit of one request, but for a log that is followed."`

	LeaderElect         bool          `section:"Standbys" env:"VKUBELET_LEADER_ELECT" envDefault:"false" doc:"Of the agents with this node name, one serves the Node and the others stand by. Not for the container and process providers."`
	LeaderNamespace     string        `env:"VKUBELET_LEADER_NAMESPACE" envDefault:"kube-system" allowed:"the name of a namespace" doc:"Where the election's Lease is, named vkubelet- and the node's name."`
	LeaderLeaseDuration time.Duration `env:"VKUBELET_LEADER_LEASE_DURATION" envDefault:"12s" min:"3s" max:"5m" doc:"How long standbys wait for a silent leader."`
	LeaderRenewDeadline time.Duration `env:"VKUBELET_LEADER_RENEW_DEADLINE" default:"two thirds of the Lease's duration" min:"1s" doc:"How long a leader that cannot renew the Lease goes on before it exits."`
	LeaderRetryPeriod   time.Duration `env:"VKUBELET_LEADER_RETRY_PERIOD" envDefault:"500ms" min:"100ms" doc:"The pause between the leader's renewals. A standby looks at the Lease after 1 to 2.2 times this."`

	FeatureGates  FeatureGates `section:"Cluster duties" env:"VKUBELET_FEATURE_GATES" default:"all off" allowed:"any of Routes=true, LoadBalancer=true and Admission=true, joined by commas" doc:"What the agent does for the whole cluster. Each gate needs the rights of its file in deploy/kubernetes."`
	AdmissionPort int          `env:"VKUBELET_ADMISSION_PORT" envDefault:"10260" min:"0" max:"65535" doc:"The port of the Admission gate's webhook, which the API server must reach; 0 takes any free one."`

	// joining is nil if the credentials are used as they are.
	joining *join.Settings
	// What the files named above hold. A node that has yet to join has no credentials.
	credentials *kube.Credentials
	servingCert *tls.Certificate
	clientCA    []byte
	registryCA  []byte
	remote      *kube.Credentials
	pluginCA    []byte
}

// RegistryCA returns the content of RegistryCAFile.
func (c *Config) RegistryCA() []byte { return c.registryCA }

// ProviderName names a provider.
type ProviderName string

// The providers.
const (
	Container ProviderName = "container"
	Process   ProviderName = "process"
	Cluster   ProviderName = "cluster"
	Plugin    ProviderName = "plugin"
	Mock      ProviderName = "mock"
)

// onHost reports whether the provider's pods run on the agent's own machine.
func (p ProviderName) onHost() bool { return p == Container || p == Process }

// remote reports whether the provider hands its pods to a backend with a queue of its own.
func (p ProviderName) remote() bool { return p == Cluster || p == Plugin }

// takesInputs reports whether the provider's pods get variables, volumes and tokens.
func (p ProviderName) takesInputs() bool { return p != Mock }

// PodNetwork says where the container provider's network comes from.
type PodNetwork string

// BridgeNetwork is one that the provider makes itself.
const BridgeNetwork PodNetwork = "bridge"

// LogFormat is the format of the agent's own log.
type LogFormat string

// LogJSON is one JSON object a line.
const LogJSON LogFormat = "json"
