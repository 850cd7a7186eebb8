package supervisor

import (
	"context"
	"syscall"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
)

// Runtime starts and stops containers. It decides nothing about when they run.
//
// Each start or restart of a container is a run, with an ID of its own. Every method
// must be idempotent, and cope with what is left of a call that was cancelled or whose
// program was killed. The supervisor retries each error with back-off. Calls for
// different runs overlap, and one that hangs holds up no other pod.
//
// A Runtime may also be a [Checker], a [NodeDescriber], a [HealthChecker], a [Sandboxer],
// a [SandboxChecker], a [SandboxRefresher], a [VolumePreparer], a [VolumeSuspender], a [LogLocator],
// an [ExitReader], a [Cleaner], an [EnvRetainer], a [Recoverer], a [Resizer], an [Executor], an
// [Attacher], a [Dialer] or a [UsageReader].
type Runtime interface {
	// CreateContainer prepares a run, and returns how to start it. An error that is a
	// *WaitError chooses the reason that the container shows.
	CreateContainer(ctx context.Context, request Request) (Launch, error)
	// Signal sends a signal to the run's main process. SIGKILL must end all its processes.
	// A run that has exited is no error.
	Signal(ctx context.Context, id string, signal syscall.Signal) error
	// Inspect says where the run stands. For an ID that it does not know, it returns the zero State.
	Inspect(ctx context.Context, id string) (State, error)
	// Watch calls changed with the ID of each run that exits, until ctx ends. An empty ID
	// says that any run may have changed. Exits from before the call count too, so a runtime
	// that does not queue them reports an empty ID once it is watching. An error ends [Supervisor.Run].
	Watch(ctx context.Context, changed func(id string)) error
	// Forget drops the State of a run that has exited.
	Forget(ctx context.Context, id string) error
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
	// PID is that of the main process, and zero before the start.
	PID int
}

// Request asks for a new run. [Request.Env] gives its command and its variables.
type Request struct {
	Container
	PodIPs []string
	// Inputs are the pod's. They are nil if Repeat is set.
	Inputs provider.Inputs
	// Repeat is set for a restart that must do without them. Only an [EnvRetainer] gets one.
	Repeat *Repeat
	// LastImageID is the Launch.ImageID of the container's last run, or else of another container's
	// in the pod, if that run had the image which the spec names now.
	LastImageID string
	// SpecChanged is false if the pod is as it was when a container of it was last created.
	SpecChanged bool
	// Restarts is how many runs came before this one.
	Restarts int32
	// LogPath is where the run's output belongs, in the CRI format. [Request.OpenLog] writes it.
	LogPath   string
	LogLimits crilog.Limits
	// Target returns the main process of the container that an ephemeral one is to debug,
	// and zero if it has none. Call it after the pull, during which the target may restart.
	Target func() (pid int, err error)
	// DefaultVars are provider.EnvFacts.Defaults. A runtime that has any sets them before it calls Env.
	DefaultVars []provider.EnvVar

	absentTokens []absentToken
}

// Launch is a run that is ready to start. Only Start is required.
type Launch struct {
	// Start returns once Inspect shows the run as Running or Exited. It is called at
	// most once, after the run has been saved in the pod's checkpoint. ctx bounds the
	// call, not the run. An error is retried, from CreateContainer on and with the same
	// ID. For a command that cannot be executed, set State.StartError instead.
	Start func(ctx context.Context) error

	ImageID string
	// StopSignal is the image's, or zero.
	StopSignal syscall.Signal
	User       *v1.ContainerUser
	// RecursiveReadOnly holds the mount paths that are read-only with all below them.
	RecursiveReadOnly []string
}

// Phase is where a run stands. It only moves forward, until Forget.
type Phase int

const (
	// Absent says that the run has not started, or that the runtime has lost it.
	Absent Phase = iota
	// Running says that the run has started and not exited.
	Running
	// Exited says that no process of the run is left, and that its log is complete.
	Exited
)

// State is what a runtime knows of a run.
type State struct {
	Phase Phase
	// PID is that of the main process, if it has one on this host.
	PID int
	// StartedAt and FinishedAt default to when the supervisor learns of each.
	StartedAt, FinishedAt time.Time
	// ExitCode is 128 plus the signal's number for a run that a signal ended.
	ExitCode int
	// Lost says that the run has exited, and that nobody saw how.
	Lost bool
	// StartError says why the command could not be executed.
	StartError string
	// DamagedRecord is the path to which the runtime has moved a damaged record of the run.
	DamagedRecord string
}

// The reasons of a WaitError that the supervisor treats specially.
const (
	ReasonImagePull       = "ErrImagePull"
	ReasonNetworkNotReady = "NetworkNotReady"
)

const reasonConfigError = "CreateContainerConfigError"

// WaitError is a failure to create a container or a sandbox, with the reason to show for it.
type WaitError struct {
	Reason string
	Err    error
	// EventRecorded says that the runtime has given the details in an event of its own.
	EventRecorded bool
	// Image names the one that could not be pulled, if that is not the container's own.
	Image string
}

func (e *WaitError) Error() string { return e.Err.Error() }
func (e *WaitError) Unwrap() error { return e.Err }

// ConfigError marks a fault in a container's spec or in what it refers to.
func ConfigError(err error) error {
	return &WaitError{Reason: reasonConfigError, Err: err}
}
