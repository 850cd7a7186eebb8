package supervisor

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/records"
)

// podCheckpoint is all that is known of a pod across restarts of the agent. Its JSON
// form is part of the state directory's format.
type podCheckpoint struct {
	// Pod lets the pod be supervised with no Sync, and stopped after it has left the API server.
	Pod        *v1.Pod                      `json:"pod"`
	Sandbox    sandboxCheckpoint            `json:"sandbox"`
	Containers map[string]*containerHistory `json:"containers"`
	// Epoch is the zero of the pod's steady clock in the boot that Sandbox names.
	Epoch time.Time `json:"epoch,omitzero"`
	// EndedCPU is the CPU time of all the runs that have ended, in nanoseconds.
	EndedCPU uint64 `json:"endedCPU,omitempty"`
	// OOMKilledRuns counts the runs that have ended with that reason.
	OOMKilledRuns uint64 `json:"oomKilledRuns,omitempty"`
	// TerminateBy is when the grace period runs out; zero until termination begins.
	TerminateBy time.Time `json:"endBy,omitzero"`
	// StopCalled tells a pod that was stopped from one that ended by itself.
	StopCalled bool `json:"stopCalled,omitempty"`
	// Failure fails a pod that the node had to end, however its containers exit.
	Failure  *podFailure `json:"verdict,omitempty"`
	Finished bool        `json:"finished,omitempty"`
	// ClaimPlugins has the kubelet's plugin for each claim that has been read, by volume. It is for metrics alone.
	ClaimPlugins map[string]string `json:"claimPlugins,omitempty"`
}

// podFailure is the reason and the message of a failed pod.
type podFailure struct {
	Reason  string `json:"reason"`
	Message string `json:"message"`
	// OwnLimit says that the pod went past a limit of its own, and the node is not at fault.
	OwnLimit bool `json:"ownLimit,omitempty"`
}

// disrupted reports whether the pod was ended for the sake of the node.
func (f *podFailure) disrupted() bool {
	return f.Reason == provider.ReasonShutdown || f.Reason == provider.ReasonEvicted && !f.OwnLimit
}

// sandboxCheckpoint says how far the set-up of a pod's volumes and network has come.
type sandboxCheckpoint struct {
	// Generation counts the sandboxes that were lost, as to a reboot. Init
	// containers run again in each.
	Generation int      `json:"generation,omitempty"`
	BootID     string   `json:"bootID,omitempty"`
	Mounted    bool     `json:"mounted,omitempty"`
	Started    bool     `json:"started,omitempty"`
	Stopped    bool     `json:"stopped,omitempty"`
	IPs        []string `json:"ips,omitempty"`
	// AbsentTokens are those that the volumes were last written without.
	AbsentTokens []absentToken `json:"absentTokens,omitempty"`
	// OnHost says that the pod's address is the node's.
	OnHost bool `json:"onHost,omitempty"`
	// Outdated says that the sandbox is to be replaced, and Problem why. An older agent saved no Problem.
	Outdated bool   `json:"outdated,omitempty"`
	Problem  string `json:"problem,omitempty"`
}

// containerHistory is one container's latest runs.
type containerHistory struct {
	// Next is saved before the runtime is asked to start it, and becomes Current
	// once the runtime knows of it.
	Next     *containerRun `json:"next,omitempty"`
	Current  *containerRun `json:"current,omitempty"`
	Previous *containerRun `json:"previous,omitempty"`
}

// containerRun is one start of a container, up to its exit.
type containerRun struct {
	Attempt int32 `json:"attempt"`
	// ContainerID is empty in a run that goes by its run ID.
	ContainerID string            `json:"containerID,omitempty"`
	Generation  int               `json:"generation,omitempty"`
	Image       string            `json:"image"`
	ImageID     string            `json:"imageID,omitempty"`
	User        *v1.ContainerUser `json:"user,omitempty"`
	StopSignal  syscall.Signal    `json:"stopSignal,omitempty"`
	// RecursiveReadOnly holds the mount paths that the runtime made so.
	RecursiveReadOnly []string `json:"recursiveReadOnly,omitempty"`
	// Resources are those in force, which lag behind the spec's during a resize.
	Resources v1.ResourceRequirements `json:"resources,omitzero"`
	// BackOff is how long after this run's end the next may start.
	BackOff time.Duration `json:"backOff,omitempty"`
	PID     int           `json:"pid,omitempty"`
	// StartedAt is on the wall clock. Since is when the command began, on the steady one;
	// until the launch, it is the time of the intent.
	StartedAt time.Time `json:"startedAt,omitzero"`
	Since     time.Time `json:"since,omitzero"`
	// CPU is the highest reading of the run's CPU time so far, in nanoseconds.
	CPU uint64 `json:"cpu,omitempty"`
	// SteadyAt is when the run counts as started, if no startup probe decides that.
	SteadyAt time.Time `json:"steadyAt,omitzero"`

	PostStartDone bool `json:"postStartDone,omitempty"`
	StartupPassed bool `json:"startupPassed,omitempty"`
	Ready         bool `json:"ready,omitempty"`
	// Fault is set when the container has to be stopped through its own failing.
	Fault containerFault `json:"fault,omitempty"`

	Stopping *stopProgress                `json:"stopping,omitempty"`
	Exit     *v1.ContainerStateTerminated `json:"exit,omitempty"`
	// EndedAt is Exit.FinishedAt on the steady clock.
	EndedAt         time.Time `json:"endedAt,omitzero"`
	Removed         bool      `json:"removed,omitempty"`
	BackOffReported bool      `json:"backOffAnnounced,omitempty"`
	// ResetBackOff says that the back-off starts afresh after this run, as after a power cut.
	ResetBackOff bool `json:"forgiven,omitempty"`
	// Offline says that the run started or ended in an outage, whose end resets the back-off.
	Offline bool `json:"offline,omitempty"`

	// launchedHere says that this agent asked the runtime to start the run.
	launchedHere bool
	// templateProven says that this agent has counted the run as proof of its template.
	templateProven bool
}

// containerFault names the hook or the probe that failed.
type containerFault string

const (
	faultPostStart containerFault = "postStart"
	faultStartup   containerFault = "startup"
	faultLiveness  containerFault = "liveness"
)

// stopProgress says how far the stop of a run has come.
type stopProgress struct {
	By time.Time `json:"by"`
	// Restart asks for another run whatever the exit code.
	Restart     bool      `json:"restart,omitempty"`
	PreStopDone bool      `json:"preStopDone,omitempty"`
	SignalledAt time.Time `json:"signalledAt,omitzero"`
	Killed      bool      `json:"killed,omitempty"`
}

func (c *podCheckpoint) history(container string) *containerHistory {
	if c.Containers[container] == nil {
		c.Containers[container] = &containerHistory{}
	}
	return c.Containers[container]
}

// current is nil for a container that has never run.
func (c *podCheckpoint) current(container string) *containerRun {
	if h := c.Containers[container]; h != nil {
		return h.Current
	}
	return nil
}

func (c *podCheckpoint) terminating() bool { return !c.TerminateBy.IsZero() }

func (c *podCheckpoint) anyAlive() bool {
	for _, h := range c.Containers {
		if h.Current.alive() {
			return true
		}
	}
	return false
}

func (r *containerRun) alive() bool     { return r != nil && r.Exit == nil }
func (r *containerRun) ended() bool     { return r != nil && r.Exit != nil }
func (r *containerRun) succeeded() bool { return r.ended() && r.Exit.ExitCode == 0 }

// started is the status field of that name: the run is past its hook and its startup probe.
func (r *containerRun) started() bool { return r.alive() && r.PostStartDone && r.StartupPassed }

// RunPrefix starts the ID of each of a pod's runs. No UID or container name holds an underscore.
func RunPrefix(pod types.UID) string { return string(pod) + "_" }

// runID names a run to the runtime.
func runID(pod types.UID, container string, attempt int32) string {
	return fmt.Sprintf("%s%s_%d", RunPrefix(pod), container, attempt)
}

// newContainerID has the 64 hex digits that other runtimes' IDs have.
func newContainerID(runID string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(runID))) }

func (c *podCheckpoint) containerID(container string, of *containerRun) string {
	return cmp.Or(of.ContainerID, runID(c.Pod.UID, container, of.Attempt))
}

func parseRunID(id string) (pod types.UID, container string, attempt int32) {
	uid, rest, _ := strings.Cut(id, "_")
	container, digits, _ := strings.Cut(rest, "_")
	number, _ := strconv.ParseInt(digits, 10, 32)
	return types.UID(uid), container, int32(number)
}

const (
	// damagedSuffix is added to the name of a checkpoint that is set aside.
	damagedSuffix = ".damaged"
	// ReasonDamagedRecord is that of the event for any damaged record of a pod, a runtime's own included.
	ReasonDamagedRecord = "DamagedRecord"
)

// checkpointStore is the folder that holds one file for each pod's checkpoint.
type checkpointStore struct{ records.Folder[podCheckpoint] }

func newCheckpointStore(stateDir string) checkpointStore {
	return checkpointStore{records.Folder[podCheckpoint](filepath.Join(stateDir, "pods"))}
}

// load reads every checkpoint, and sets aside those that are damaged. It also returns the
// pods that have a damaged checkpoint and no other.
func (s checkpointStore) load(log *slog.Logger) (loaded []*podCheckpoint, damaged []types.UID, err error) {
	paths, err := s.Open()
	if err != nil {
		return nil, nil, err
	}
	unrecorded := sets.New[types.UID]()
	for _, path := range paths {
		name, wasSetAside := strings.CutSuffix(filepath.Base(path), damagedSuffix)
		uid, isRecord := strings.CutSuffix(name, records.Suffix)
		if !isRecord || len(validation.IsDNS1123Subdomain(uid)) > 0 {
			continue
		}
		if !wasSetAside {
			c, err := s.readValid(path)
			if err == nil {
				loaded = append(loaded, c)
				continue
			}
			log.Error("a pod's record is damaged; it will be rebuilt from the pod and its containers", "path", path, "error", err)
			if err := errors.Join(os.RemoveAll(path+damagedSuffix), os.Rename(path, path+damagedSuffix)); err != nil {
				log.Error("cannot set the damaged record aside", "error", err)
			}
		}
		unrecorded.Insert(types.UID(uid))
	}
	for _, c := range loaded {
		unrecorded.Delete(c.Pod.UID)
	}
	return loaded, unrecorded.UnsortedList(), nil
}

// damagedPath returns where the pod's damaged checkpoint is, if it has one.
func (s checkpointStore) damagedPath(uid types.UID) (path string, found bool) {
	path = s.Path(uid) + damagedSuffix
	_, err := os.Lstat(path)
	return path, err == nil
}

func (s checkpointStore) remove(uid types.UID) error {
	return errors.Join(os.RemoveAll(s.Path(uid)+damagedSuffix), s.Remove(uid))
}

func (s checkpointStore) readValid(path string) (*podCheckpoint, error) {
	c, err := s.Read(path)
	if err != nil {
		return nil, err
	}
	if c.Pod == nil || filepath.Base(path) != string(c.Pod.UID)+records.Suffix || c.Containers == nil {
		return nil, errors.New("it does not describe the pod of its name")
	}
	for name, h := range c.Containers {
		if h == nil {
			return nil, fmt.Errorf("container %q has no history", name)
		}
	}
	return &c, nil
}

// save leaves out the parts of the pod's status and metadata that no restart depends on.
func (s checkpointStore) save(c *podCheckpoint) error {
	slim := *c
	slim.Pod = &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: c.Pod.Namespace, Name: c.Pod.Name, UID: c.Pod.UID},
		Spec:       c.Pod.Spec,
		Status:     v1.PodStatus{StartTime: c.Pod.Status.StartTime},
	}
	for key, value := range c.Pod.Annotations {
		if key == podspec.SourceAnnotation || strings.HasPrefix(key, v1.DeprecatedAppArmorBetaContainerAnnotationKeyPrefix) {
			metav1.SetMetaDataAnnotation(&slim.Pod.ObjectMeta, key, value)
		}
	}
	if err := s.Save(c.Pod.UID, slim); err != nil {
		return fmt.Errorf("saving the pod's record: %w", err)
	}
	return nil
}
