package supervisor

import (
	"context"
	"io"
	"syscall"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

// Runtime makes and unmakes what a pod's processes run in. It decides nothing
// about when they run.
//
// Every method is idempotent and must cope with the leftovers of a call that
// was cancelled or whose process was killed. The supervisor retries each error
// with back-off. It overlaps calls for one pod only where they concern different
// containers, or refresh volumes.
type Runtime interface {
	// Name is the scheme of container IDs.
	Name() string
	Node(ctx context.Context) (provider.NodeInfo, error)
	// Check is provider.Provider's, for what depends on the runtime.
	Check(pod *v1.Pod) error

	// PrepareVolume makes one volume. For a volume that podspec.HasFiles, it
	// returns the folder that the supervisor is to fill.
	PrepareVolume(ctx context.Context, pod *v1.Pod, spec *v1.Volume, in provider.Inputs) (FileTarget, error)
	// StartSandbox makes what the pod's containers share, and returns its addresses.
	StartSandbox(ctx context.Context, pod *v1.Pod, in provider.Inputs) ([]string, error)
	// HasSandbox reports whether the sandbox of an earlier agent is still whole.
	HasSandbox(pod *v1.Pod) bool
	// StopSandbox ends whatever of the pod still runs, and gives up its network,
	// its Secrets and its other volumes.
	StopSandbox(ctx context.Context, pod types.UID) error
	// Sandboxes lists the pods that StopSandbox would find anything of.
	Sandboxes() ([]types.UID, error)
	// LogDir is the folder for the pod's logs, which the keeper makes.
	LogDir(pod *v1.Pod) string
	// RemoveLogs may be given a pod of which only the UID is known.
	RemoveLogs(pod *v1.Pod) error

	// CreateContainer prepares one run of a container for the keeper to launch.
	// An error that is a *WaitError chooses the reason that the pod shows.
	CreateContainer(ctx context.Context, request Request) (Launch, error)
	// Resize gives a running container the resources of its spec.
	Resize(ctx context.Context, container Container) error
	// ExitInfo reads what a run left behind. It is prompt.
	ExitInfo(container Container) ExitInfo
	// RemoveContainer frees what an ended run holds.
	RemoveContainer(ctx context.Context, container Container) error

	Exec(ctx context.Context, container Container, command []string, streams provider.Streams) error
	Dial(ctx context.Context, pod *v1.Pod, port int32) (io.ReadWriteCloser, error)
	// Usage measures running containers, by ID, and leaves out those that just ended.
	Usage(ctx context.Context, containers []Container) (map[string]Usage, error)
}

// Readdresser is a Runtime whose pods have addresses that the node can lose.
type Readdresser interface {
	// Addresses returns what StartSandbox did, or nothing if that is no longer known.
	Addresses(pod *v1.Pod) []string
	// AddressesLost reports whether the addresses that StartSandbox gave the pod are
	// known to lie outside the node's ranges. It never blocks.
	AddressesLost(pod *v1.Pod, ips []string) bool
	// ResetSandbox undoes StartSandbox and keeps the volumes. None of the pod's
	// containers runs, and StartSandbox or StopSandbox follows.
	ResetSandbox(ctx context.Context, pod *v1.Pod) error
}

// FileTarget says where a volume's files go and who owns them.
type FileTarget struct {
	Dir   string
	Owner volume.Owner
}

// Container is one run of one of a pod's containers.
type Container struct {
	Pod  *v1.Pod
	Spec *v1.Container
	// ID is unique to the run, and safe as a file name.
	ID string
	// ContainerID is the run's name in the status. Add-ons look for it in the names
	// of cgroups and logs.
	ContainerID string
	// PID is the main process; zero before the launch.
	PID int
}

// Request asks for a new run.
type Request struct {
	Container
	PodIPs []string
	Inputs provider.Inputs
	// SpecChanged is false if the pod is as it was when a container of it was last created.
	SpecChanged bool
	// Restarts is how many runs came before this one.
	Restarts int32
	// LogPath is where the keeper will write the run's output.
	LogPath string
	// Target returns the main process of the container that an ephemeral one is to debug,
	// and zero if it has none. Ask after the pull, during which the target may restart.
	Target func() (pid int, err error)
}

// Launch is a run that is ready to start.
type Launch struct {
	// Task lacks the ID, the log and the stdin and terminal settings, which the
	// supervisor fills in.
	Task keeper.Spec
	// CommandRuns is set if Task is a launcher, and reports whether that has started the command.
	CommandRuns func() bool
	ImageID     string
	// StopSignal is the image's, or zero.
	StopSignal syscall.Signal
	User       *v1.ContainerUser
	// RecursiveReadOnly holds the mount paths that are read-only with all below them.
	RecursiveReadOnly []string
}

// ExitInfo is what an ended run left behind.
type ExitInfo struct {
	// MessageFile is the container's termination message file, at a path that the
	// pod cannot redirect.
	MessageFile string
	// StartError says why the command did not run, where the keeper cannot know.
	StartError string
	// OOMKilled says that the kernel killed a process of the run for want of memory.
	OOMKilled bool
	// CPUNanoseconds is all that the run used, or zero if that is not known.
	CPUNanoseconds uint64
}

// Usage is what a running container consumes.
type Usage struct {
	// CPUNanoseconds counts from the container's start.
	CPUNanoseconds uint64
	// CPUVolatile says that the runtime forgets that time when the processes end.
	CPUVolatile bool
	// MemoryBytes includes the page cache; WorkingSetBytes only what cannot be dropped.
	MemoryBytes, WorkingSetBytes, RSSBytes uint64
	Processes                              uint64
}

// The reasons of a WaitError that the supervisor treats specially.
const (
	ReasonImagePull       = "ErrImagePull"
	ReasonNetworkNotReady = "NetworkNotReady"
)

// WaitError is a failure to create a container or a sandbox, with the reason to show for it.
type WaitError struct {
	Reason string
	Err    error
	// EventRecorded says that the runtime has given the details in an event of its own.
	EventRecorded bool
}

func (e *WaitError) Error() string { return e.Err.Error() }
func (e *WaitError) Unwrap() error { return e.Err }

// ConfigError marks a fault in a container's spec or in what it refers to.
func ConfigError(err error) error {
	return &WaitError{Reason: "CreateContainerConfigError", Err: err}
}
