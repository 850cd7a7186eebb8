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

// Member is one container of a pod's spec.
type Member struct {
	*v1.Container
	// Path is where the container stands in the pod, for messages.
	Path *field.Path
	role role
	// target is the container that an ephemeral one debugs.
	target string
}

// Members lists a pod's init, main and ephemeral containers, in that order.
func Members(pod *v1.Pod) []Member {
	containers := podspec.Containers(pod)
	all := make([]Member, len(containers))
	firstMain := len(pod.Spec.InitContainers)
	firstEphemeral := firstMain + len(pod.Spec.Containers)
	for i, c := range containers {
		all[i] = Member{Container: c.Container, Path: c.Path, role: roleInit}
		switch m := &all[i]; {
		case i >= firstEphemeral:
			m.role = roleEphemeral
			m.target = pod.Spec.EphemeralContainers[i-firstEphemeral].TargetContainerName
		case i >= firstMain:
			m.role = roleMain
		case podspec.IsSidecar(c.Container):
			m.role = roleSidecar
		}
	}
	return all
}

// RunsToCompletionFirst reports whether the container ends before any later one starts.
func (m Member) RunsToCompletionFirst() bool { return m.role == roleInit }

func findMember(pod *v1.Pod, name string) (Member, bool) {
	for _, m := range Members(pod) {
		if m.Name == name {
			return m, true
		}
	}
	return Member{}, false
}

func memberCount(pod *v1.Pod) int {
	return len(pod.Spec.InitContainers) + len(pod.Spec.Containers) + len(pod.Spec.EphemeralContainers)
}

// mountedVolumes names the volumes that any container mounts. The kubelet sets up no other.
func mountedVolumes(pod *v1.Pod) sets.Set[string] {
	names := sets.New[string]()
	for _, m := range Members(pod) {
		for _, mount := range m.VolumeMounts {
			names.Insert(mount.Name)
		}
	}
	return names
}

func (m Member) restartPolicy(pod *v1.Pod) v1.RestartPolicy {
	switch {
	case m.role == roleEphemeral:
		return v1.RestartPolicyNever
	case m.RestartPolicy != nil:
		return v1.RestartPolicy(*m.RestartPolicy)
	case m.role == roleInit && pod.Spec.RestartPolicy != v1.RestartPolicyNever:
		return v1.RestartPolicyOnFailure
	default:
		return pod.Spec.RestartPolicy
	}
}

// restartsAfter reports whether the container's rules and policy want another run.
func (m Member) restartsAfter(pod *v1.Pod, exitCode int32) bool {
	for _, rule := range m.RestartPolicyRules {
		if codes := rule.ExitCodes; codes != nil &&
			slices.Contains(codes.Values, exitCode) == (codes.Operator == v1.ContainerRestartRuleOnExitCodesOpIn) {
			return true
		}
	}
	switch m.restartPolicy(pod) {
	case v1.RestartPolicyNever:
		return false
	case v1.RestartPolicyOnFailure:
		return exitCode != 0
	default:
		return true
	}
}

func (m Member) postStart() *v1.LifecycleHandler {
	return ptr.Deref(m.Lifecycle, v1.Lifecycle{}).PostStart
}

func (m Member) preStop() *v1.LifecycleHandler {
	return ptr.Deref(m.Lifecycle, v1.Lifecycle{}).PreStop
}

// stopSignal is the spec's, else the image's, else SIGTERM. It is zero for a name
// that this host does not know.
func (m Member) stopSignal(ofImage syscall.Signal) syscall.Signal {
	if name := ptr.Deref(m.Lifecycle, v1.Lifecycle{}).StopSignal; name != nil {
		return unix.SignalNum(string(*name))
	}
	return cmp.Or(ofImage, syscall.SIGTERM)
}

func gracePeriod(pod *v1.Pod) time.Duration {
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
