package supervisor

import (
	"cmp"
	"fmt"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

// role is the part that a container plays in its pod.
type role int

const (
	roleInit role = iota
	roleSidecar
	roleMain
	roleEphemeral
)

// PodContainer is one container of a pod's spec.
type PodContainer struct {
	*v1.Container
	// Path is where the container stands in the pod, for messages.
	Path *field.Path
	role role
	// target is the container that an ephemeral one debugs.
	target string
}

// PodContainers lists a pod's init, main and ephemeral containers, in that order.
func PodContainers(pod *v1.Pod) []PodContainer {
	containers := podspec.Containers(pod)
	all := make([]PodContainer, len(containers))
	firstMain := len(pod.Spec.InitContainers)
	firstEphemeral := firstMain + len(pod.Spec.Containers)
	for i, c := range containers {
		all[i] = PodContainer{Container: c.Container, Path: c.Path, role: roleInit}
		switch ctr := &all[i]; {
		case i >= firstEphemeral:
			ctr.role = roleEphemeral
			ctr.target = pod.Spec.EphemeralContainers[i-firstEphemeral].TargetContainerName
		case i >= firstMain:
			ctr.role = roleMain
		case podspec.IsSidecar(c.Container):
			ctr.role = roleSidecar
		}
	}
	return all
}

// RunsToCompletionFirst reports whether the container ends before any later one starts.
func (ctr PodContainer) RunsToCompletionFirst() bool { return ctr.role == roleInit }

func findContainer(pod *v1.Pod, name string) (PodContainer, bool) {
	for _, ctr := range PodContainers(pod) {
		if ctr.Name == name {
			return ctr, true
		}
	}
	return PodContainer{}, false
}

func containerCount(pod *v1.Pod) int {
	return len(pod.Spec.InitContainers) + len(pod.Spec.Containers) + len(pod.Spec.EphemeralContainers)
}

// mountedVolumes names the volumes that any container mounts. The kubelet sets up no other.
func mountedVolumes(pod *v1.Pod) sets.Set[string] {
	names := sets.New[string]()
	for _, ctr := range PodContainers(pod) {
		for _, mount := range ctr.VolumeMounts {
			names.Insert(mount.Name)
		}
	}
	return names
}

func (ctr PodContainer) restartPolicy(pod *v1.Pod) v1.RestartPolicy {
	switch {
	case ctr.role == roleEphemeral:
		return v1.RestartPolicyNever
	case ctr.RestartPolicy != nil:
		return v1.RestartPolicy(*ctr.RestartPolicy)
	case ctr.role == roleInit && pod.Spec.RestartPolicy != v1.RestartPolicyNever:
		return v1.RestartPolicyOnFailure
	default:
		return pod.Spec.RestartPolicy
	}
}

// restartsAfter reports whether the container's rules and policy want another run.
func (ctr PodContainer) restartsAfter(pod *v1.Pod, exitCode int32) bool {
	for _, rule := range ctr.RestartPolicyRules {
		if codes := rule.ExitCodes; codes != nil &&
			slices.Contains(codes.Values, exitCode) == (codes.Operator == v1.ContainerRestartRuleOnExitCodesOpIn) {
			return true
		}
	}
	switch ctr.restartPolicy(pod) {
	case v1.RestartPolicyNever:
		return false
	case v1.RestartPolicyOnFailure:
		return exitCode != 0
	default:
		return true
	}
}

func (ctr PodContainer) postStart() *v1.LifecycleHandler {
	return ptr.Deref(ctr.Lifecycle, v1.Lifecycle{}).PostStart
}

func (ctr PodContainer) preStop() *v1.LifecycleHandler {
	return ptr.Deref(ctr.Lifecycle, v1.Lifecycle{}).PreStop
}

// stopSignal is the spec's, else the image's, else SIGTERM. It is zero for a name
// that this host does not know.
func (ctr PodContainer) stopSignal(ofImage syscall.Signal) syscall.Signal {
	if name := ptr.Deref(ctr.Lifecycle, v1.Lifecycle{}).StopSignal; name != nil {
		return unix.SignalNum(string(*name))
	}
	return cmp.Or(ofImage, syscall.SIGTERM)
}

// GracePeriod is how long the pod's spec gives its containers to stop.
func GracePeriod(pod *v1.Pod) time.Duration {
	return seconds(ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, v1.DefaultTerminationGracePeriodSeconds))
}

// seconds saturates at a century, where the API's 64 bits would overflow a Duration.
func seconds(n int64) time.Duration {
	const century = 100 * 365 * 24 * 60 * 60
	return time.Duration(min(n, century)) * time.Second
}

// formatPod names a pod as the kubelet's messages do.
func formatPod(pod *v1.Pod) string {
	return fmt.Sprintf("%s_%s(%s)", pod.Name, pod.Namespace, pod.UID)
}
