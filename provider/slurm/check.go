package slurm

import (
	"errors"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/slurm/apptainer"
	"github.com/vkubelet/vkubelet/provider/slurm/sandbox"
	"github.com/vkubelet/vkubelet/provider/supervisor/hostpath"
	"github.com/vkubelet/vkubelet/provider/supervisor/sysctls"
)

const (
	secretInCommandLine = "$(NAME) would put a Secret's value in the command line, which the compute node's other users can read: " +
		"have the program read the variable itself, or mount the Secret as a file"
	secretInSubPath = "$(NAME) would put a Secret's value in the mount table, which the compute node's other users can read: " +
		"take the folder's name from a ConfigMap or a field of the pod"
)

// CheckPod implements provider.PodChecker. It adds to the table's refusals those that depend on a value, a setting or the host.
func (s *Settings) CheckPod(pod *v1.Pod) error {
	// An ephemeral container that is refused waits, and does not fail its pod.
	pod = &v1.Pod{ObjectMeta: pod.ObjectMeta, Spec: pod.Spec}
	pod.Spec.EphemeralContainers = nil
	refused, spec := podspec.SlurmProvider().Refusals(pod), field.NewPath("spec")
	s.refuseRequest(pod, &refused)
	s.refuseNetwork(pod, &refused)
	refuseContainers(pod, &refused)
	refused.Add(pod.Spec.HostPID, spec.Child("hostPID"), "a container must not see the user's other processes")
	refused.Add(pod.Spec.HostIPC, spec.Child("hostIPC"), "a container must not share memory with the user's other processes")
	for i, volume := range pod.Spec.Volumes {
		refused.Add(volume.EmptyDir != nil && strings.HasPrefix(string(volume.EmptyDir.Medium), string(v1.StorageMediumHugePages)),
			spec.Child("volumes").Index(i).Child("emptyDir", "medium"), "huge pages are not supported")
		if volume.HostPath != nil {
			if err := s.checkHostPath(volume.HostPath); err != nil {
				refused.AddNodeLocal(true, spec.Child("volumes").Index(i).Child("hostPath", "path"), err.Error())
			}
		}
	}
	asRun := v1.Pod{Spec: v1.PodSpec{SecurityContext: pod.Spec.SecurityContext, HostNetwork: pod.Spec.HostNetwork || s.onHostNetwork()}}
	return refused.Join(sysctls.Check(&asRun, nil))
}

// CheckEphemeral implements provider.EphemeralChecker.
func (*slurmProvider) CheckEphemeral(pod *v1.Pod, index int) error { return checkEphemeral(pod, index) }

func checkEphemeral(pod *v1.Pod, index int) error {
	refused := podspec.SlurmProvider().EphemeralRefusals(pod, index)
	alone := make([]v1.EphemeralContainer, index+1)
	alone[index] = pod.Spec.EphemeralContainers[index]
	refuseContainers(&v1.Pod{Spec: v1.PodSpec{EphemeralContainers: alone}}, &refused)
	return refused.Err()
}

func refuseContainers(pod *v1.Pod, refused *podspec.Refusals) {
	apptainer.Refuse(pod, refused)
	for _, container := range podspec.Containers(pod) {
		refuseExposedSecrets(container, refused)
		for i, mount := range container.VolumeMounts {
			path := container.Path.Child("volumeMounts").Index(i)
			refused.Add(ptr.Deref(mount.RecursiveReadOnly, "") == v1.RecursiveReadOnlyEnabled, path.Child("recursiveReadOnly"),
				"only the top of a mount is made read-only: use IfPossible")
		}
	}
}

// checkHostPath spares a pod the wait in the queue. The job checks again, as the compute node may have other links.
func (s *Settings) checkHostPath(spec *v1.HostPathVolumeSource) error {
	_, err := s.allowedFolders.Find(spec, slices.Concat(s.privatePaths, sandbox.SystemPaths()))
	if errors.Is(err, hostpath.ErrUnresolved) {
		return nil
	}
	return err
}

func (s *Settings) refuseNetwork(pod *v1.Pod, refused *podspec.Refusals) {
	spec := field.NewPath("spec")
	onHost := pod.Spec.HostNetwork || s.onHostNetwork()
	refused.Add(pod.Spec.DNSPolicy == v1.DNSClusterFirstWithHostNet && (onHost || !s.exports), spec.Child("dnsPolicy"),
		"compute nodes do not reach the cluster's DNS: use Default, or None with a dnsConfig")
	for _, container := range podspec.Containers(pod) {
		for i, port := range container.Ports {
			path := container.Path.Child("ports").Index(i)
			refused.AddNodeLocal(port.HostPort != 0 && !onHost, path.Child("hostPort"),
				"no port of the compute node leads into a pod's own network: set hostNetwork: true, or use kubectl port-forward")
			refused.Add(port.HostPort != 0 && onHost && port.HostPort != port.ContainerPort, path.Child("hostPort"),
				"must equal containerPort, since this node's pods are on the compute node's network")
			refused.Add(!slices.Contains([]string{"", "0.0.0.0", "::"}, port.HostIP) && !pod.Spec.HostNetwork, path.Child("hostIP"),
				"the program itself chooses the addresses that it listens on")
		}
	}
}

// refuseExposedSecrets finds those that the spec shows. Which variables an envFrom sets is known only to resolveInputs.
func refuseExposedSecrets(container podspec.Container, refused *podspec.Refusals) {
	secrets := sets.New[string]()
	holdsSecret := func(text string) (holds bool) {
		podspec.Expand(text, func(name string) (string, bool) {
			holds = holds || secrets.Has(name)
			return "", true
		})
		return holds
	}
	for _, variable := range container.Env {
		if variable.ValueFrom != nil && variable.ValueFrom.SecretKeyRef != nil || holdsSecret(variable.Value) {
			secrets.Insert(variable.Name)
		} else {
			secrets.Delete(variable.Name)
		}
	}
	for i, word := range container.Command {
		refused.Add(holdsSecret(word), container.Path.Child("command").Index(i), secretInCommandLine)
	}
	for i, word := range container.Args {
		refused.Add(holdsSecret(word), container.Path.Child("args").Index(i), secretInCommandLine)
	}
	for i, mount := range container.VolumeMounts {
		refused.Add(holdsSecret(mount.SubPathExpr), container.Path.Child("volumeMounts").Index(i).Child("subPathExpr"), secretInSubPath)
	}
}
