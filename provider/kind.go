package provider

import (
	"context"
	"log/slog"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/provider/setting"
)

// Kind declares a provider: it is one value of VKUBELET_PROVIDER. A program
// passes its kinds to cli.Main. Only Name and Settings are required.
type Kind struct {
	// Name is a lower-case DNS label. It is also the default value of the Node's taint.
	Name string
	// Summary follows the name in the output of the providers command.
	Summary      string
	Capabilities Capabilities
	// Settings returns a pointer to a new struct of the provider's settings.
	Settings func() Settings
	// Commands are the hidden commands that the provider needs the program to have.
	Commands []Command
	// TrimPod drops from a pod what the provider never reads, before the agent caches it.
	TrimPod func(*v1.Pod)
}

// Settings is a struct of a provider's environment variables, with the tags that
// package [setting] describes. The agent fills and checks it, and lists it in the
// output of the config command.
//
// It may also be a [Completer], a [HostChecker], a [BackendChecker], a
// [DiskEvictor], a [RouteInspector], a [NetworkChecker], a [VolumeChecker], a [PodChecker], an
// [Inspector] or a [TrialRunner].
type Settings interface {
	// Open makes the provider, and finds again what it ran before the agent
	// restarted. ctx bounds the opening only.
	Open(ctx context.Context, host Host) (Provider, error)
}

// Capabilities tell the agent how to treat a provider. The zero value suits one
// that hands its pods to a remote backend.
type Capabilities struct {
	// HostLocal says that the pods live on the agent's own host. The Node then takes
	// the host's name and operating system, there can be no standby, and the reset
	// command ends the pods.
	HostLocal bool
	// HostFiles says that pods see the host's file system, so that only the modes of
	// the agent's credentials keep them from pods.
	HostFiles bool
	// Simulated says that pods run nowhere. Sync then gets no Inputs.
	Simulated bool
	// NoQueue says that a pod for which the Node has no room fails, as under the
	// kubelet. Otherwise it waits for room.
	NoQueue bool
	// DaemonSetPods says that the provider runs the pods of DaemonSets that tolerate
	// every taint. Otherwise they are shown as skipped.
	DaemonSetPods bool
	// VolumeClaims says that the provider calls Inputs.Claim. It gets Host.Storage, and doctor checks the rights for both.
	VolumeClaims bool
	// RuntimeClasses says that the provider calls [RuntimeHandler], so that doctor checks the right for it.
	RuntimeClasses bool
	// Images says that the provider is an [ImageStore]. It must be HostLocal.
	Images bool
	// Routes allows the Routes feature gate. The provider must be a [Router].
	Routes bool
	// LoadBalancers allows the LoadBalancer feature gate. The provider must be
	// HostLocal or a [Balancer].
	LoadBalancers bool
	// ManyNodes allows VKUBELET_NODE_COUNT above 1. One provider then gets the pods of all the Nodes.
	ManyNodes bool
	// NeedsClusterID makes start-up wait until Host.ClusterID is known. Otherwise it may be empty.
	NeedsClusterID bool
}

// Remote reports whether the pods run on other machines than the agent's.
func (c Capabilities) Remote() bool { return !c.HostLocal && !c.Simulated }

// Command is a hidden command, through which a provider runs this program as a
// helper process. Kinds that list a command of one name share the first of them.
type Command struct {
	Name string
	// Run gets the arguments after the name, and returns the exit code. It is called
	// before any flag or setting is read. stateDir finds the agent's state directory.
	Run func(args []string, stateDir func() (string, error)) int
	// Stop, if set, ends the command's process for a state directory, if one runs.
	// The reset command calls it once the pods are gone.
	Stop func(ctx context.Context, stateDir string, log *slog.Logger) error
}

// Completer is a Settings that needs more than each variable's own parsing.
type Completer interface {
	// Complete fills in what depends on other settings, reads the files that they name,
	// and reports mistakes through the loader. It is called for the chosen provider only,
	// before any other method, and even if some variables were refused.
	Complete(agent AgentSettings, loader *setting.Loader)
}

// AgentSettings are those of the agent's own settings that a provider may depend on.
type AgentSettings struct {
	NodeName string
	// StateDir need not exist yet.
	StateDir      string
	ClusterDomain string
	// MaxPods is zero if the operator leaves it to the provider.
	MaxPods int
	// RoutesGate and LoadBalancerGate say which feature gates are on.
	RoutesGate, LoadBalancerGate bool
	// Gateway says that the node links to the gateway, and Exports that the provider will get Host.Exports.
	Gateway, Exports bool
	// Version is the program's.
	Version string
	// CredentialFiles are the agent's own keys and tokens outside StateDir, which no pod may read.
	CredentialFiles []string
	// LoadKubeconfig reads the credentials for a backend that is a Kubernetes cluster.
	// Its errors quote no secret.
	LoadKubeconfig func(path string) (*rest.Config, error)
	// Resetting says that the provider is opened only to end its pods. The mistakes
	// that Complete reports are then ignored.
	Resetting bool
}

// HostChecker is a Settings whose provider needs something of this host.
type HostChecker interface {
	// CheckHost says what the host lacks, and changes nothing. The doctor command shows
	// its error, and the agent exits with it, with code 2, before anything is made.
	CheckHost() error
}

// BackendChecker is a Settings whose provider has a backend that may be unreachable at start-up.
type BackendChecker interface {
	// CheckBackend says why the backend does not answer or does not accept the agent.
	// It changes nothing, and only the doctor command calls it.
	CheckBackend(ctx context.Context) error
}

// Fix is the part of an error that says what the operator should do. Wrap it at the
// end of the message, and the doctor command shows it on a line of its own:
//
//	fmt.Errorf("crun is not on PATH: %w", provider.Fix("install it"))
type Fix string

func (f Fix) Error() string { return string(f) }

// Problems is the error of a check that has several findings.
type Problems struct {
	Summary string
	List    []error
}

func (p *Problems) Error() string {
	lines := []string{p.Summary + ":"}
	for _, problem := range p.List {
		lines = append(lines, problem.Error())
	}
	return strings.Join(lines, "\n  - ")
}

// DiskEvictor is a Settings whose provider evicts pods when the state directory's disk fills.
type DiskEvictor interface {
	// EvictsBelow returns, for the doctor command, the free bytes below which it does so
	// on a disk of this size, and the variable that sets them.
	EvictsBelow(diskSize uint64) (free uint64, variable string)
}

// RouteInspector is a Settings whose provider is a [Router].
type RouteInspector interface {
	// InspectRoutes tells the doctor command how the host's routes stand. It changes nothing.
	InspectRoutes(topology Topology) (Routing, error)
}

// NetworkChecker is a Settings whose provider can take its pods' network from the cluster's add-on.
type NetworkChecker interface {
	// UsesNetworkAddOn reports whether it is set to. With no API server, only pods on the
	// host's network are then expected to run.
	UsesNetworkAddOn() bool
	// CheckNetworkAddOn says what the add-on has yet to install on this host, and changes
	// nothing. The doctor command shows its error as a warning.
	CheckNetworkAddOn() error
}

// VolumeChecker is a Settings whose provider needs the API server for some volumes.
type VolumeChecker interface {
	// CheckVolumeOffline says why the volume would keep its pod down after a reboot with no API
	// server, and changes nothing. bound is nil unless it has a claim. The doctor command asks.
	CheckVolumeOffline(stateDir string, pod *v1.Pod, volume *v1.Volume, bound *v1.PersistentVolume) error
}

// PodChecker is a Settings that knows some of its provider's refusals before it is opened.
type PodChecker interface {
	// CheckPod returns nil for a pod that the provider may accept. The doctor command asks about static pods.
	CheckPod(pod *v1.Pod) error
}

// Finding is one line of the doctor command's output.
type Finding struct {
	// Check names what was checked, in a few words.
	Check  string
	Detail string
	// Fix is empty for a check that has passed. Any other has failed, unless Warning is set.
	Fix     Fix
	Warning bool
}

// Inspector is a Settings that has more to tell the doctor command than what stops the agent.
type Inspector interface {
	// Inspect changes nothing. It is called only if CheckHost and CheckBackend have passed.
	Inspect(ctx context.Context) []Finding
}

// TrialRunner is a Settings that can try its backend with real work, for doctor --trial.
type TrialRunner interface {
	// RunTrial reports each finding as it is made. It is called only if CheckHost and CheckBackend
	// have passed. It limits its own time, may run beside an agent, and removes what it has
	// made before it returns, even if ctx has ended.
	RunTrial(ctx context.Context, report func(Finding))
}
