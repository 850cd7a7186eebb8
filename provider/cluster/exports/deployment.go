package exports

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/cluster/relay"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

const (
	// relayHome stands where a remote namespace has its home one's name, and no namespace can have it.
	// The admission policies know the relay's namespace by it.
	relayHome = "_relay"
	// relayName is that of the Deployment, its container, and the Service of its name server.
	relayName = "relay"
	// protocolKey makes a new protocol roll the Deployment, even if its image is the tag latest.
	protocolKey = remoteapi.KeyPrefix + "relay-protocol"
	// replicas keeps the pods' DNS up while a node is drained.
	replicas = 2
	// maxTolerations bounds what the node's pods can add to the relay's spec.
	maxTolerations = 64
	repository     = "ghcr.io/vkubelet/vkubelet"
)

// DefaultImage is the released image for a version of the agent. Any other build gets the latest.
func DefaultImage(version string) string {
	if regexp.MustCompile(`^v?\d+\.\d+\.\d+(-(alpha|beta|rc)\.?\d+)?$`).MatchString(version) {
		return repository + ":v" + strings.TrimPrefix(version, "v")
	}
	return repository + ":latest"
}

// relayLabels lack the ownership mark: the relay is no pod of the node, and what it requests is not the node's to offer.
func relayLabels() labels.Set { return labels.Set{"app.kubernetes.io/name": "vkubelet-relay"} }

func relayMeta(owner remoteapi.Owner, name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: owner.Namespace(relayHome), Name: name, Labels: owner.Labels(), Annotations: map[string]string{}}
}

// relayDeployment meets the restricted Pod Security Standard. Its annotation AppliedKey identifies the spec.
func relayDeployment(opts Options) *appsv1.Deployment {
	selector := map[string]string{}
	maps.Copy(selector, opts.NodeSelector)
	selector[v1.LabelOSStable] = string(v1.Linux)
	deployment := &appsv1.Deployment{ObjectMeta: relayMeta(opts.Owner, relayName), Spec: appsv1.DeploymentSpec{
		Replicas: new(int32(replicas)), RevisionHistoryLimit: new(int32(1)),
		Selector: &metav1.LabelSelector{MatchLabels: relayLabels()},
		// One old pod serves until a new one does, so a wrong image takes no pod's DNS away. A quota needs no room for a third.
		Strategy: appsv1.DeploymentStrategy{Type: appsv1.RollingUpdateDeploymentStrategyType, RollingUpdate: &appsv1.RollingUpdateDeployment{
			MaxUnavailable: new(intstr.FromInt32(1)), MaxSurge: new(intstr.FromInt32(0)),
		}},
		Template: v1.PodTemplateSpec{
			ObjectMeta: metav1.ObjectMeta{Labels: relayLabels(), Annotations: map[string]string{protocolKey: strconv.Itoa(relay.Version)}},
			Spec: v1.PodSpec{
				NodeSelector: selector, AutomountServiceAccountToken: new(false), EnableServiceLinks: new(false),
				TopologySpreadConstraints: []v1.TopologySpreadConstraint{{
					MaxSkew: 1, TopologyKey: v1.LabelHostname, WhenUnsatisfiable: v1.ScheduleAnyway,
					LabelSelector: &metav1.LabelSelector{MatchLabels: relayLabels()},
				}},
				SecurityContext: &v1.PodSecurityContext{
					RunAsNonRoot: new(true), RunAsUser: new(int64(65532)), RunAsGroup: new(int64(65532)),
					SeccompProfile: &v1.SeccompProfile{Type: v1.SeccompProfileTypeRuntimeDefault},
				},
				Containers: []v1.Container{{
					Name: relayName, Image: opts.Image, Args: []string{relay.CommandName, opts.Domain},
					TerminationMessagePolicy: v1.TerminationMessageFallbackToLogsOnError,
					Resources: v1.ResourceRequirements{
						Requests: v1.ResourceList{v1.ResourceCPU: resource.MustParse("50m"), v1.ResourceMemory: resource.MustParse("64Mi")},
						// The memory holds a full window for each of relay.MaxConnections.
						Limits: v1.ResourceList{v1.ResourceCPU: resource.MustParse("1"), v1.ResourceMemory: resource.MustParse("1Gi")},
					},
					ReadinessProbe: &v1.Probe{
						ProbeHandler:  v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: intstr.FromInt32(relay.DNSPort)}},
						PeriodSeconds: 1, TimeoutSeconds: 5, FailureThreshold: 10,
					},
					SecurityContext: &v1.SecurityContext{
						AllowPrivilegeEscalation: new(false), ReadOnlyRootFilesystem: new(true),
						Capabilities: &v1.Capabilities{Drop: []v1.Capability{"ALL"}},
					},
				}},
			},
		},
	}}
	spec, _ := json.Marshal(deployment.Spec) // a spec always encodes
	deployment.Annotations[remoteapi.AppliedKey] = remoteapi.Hash(string(spec))
	return deployment
}

// updatedDeployment returns current as it should be, or nil if it is so. It goes by an annotation, as the
// remote cluster's defaults and webhooks change the spec. While no node takes the relay, it gets the
// tolerations that the waiting pods have, as all the nodes that they may use can be tainted.
func updatedDeployment(current, wanted *appsv1.Deployment, pods []*v1.Pod, waiting []v1.Toleration) *appsv1.Deployment {
	had, applied := &current.Spec.Template.Spec, wanted.Annotations[remoteapi.AppliedKey]
	tolerations := slices.Clone(had.Tolerations)
	if !slices.ContainsFunc(pods, isServing) && slices.ContainsFunc(pods, func(pod *v1.Pod) bool { return whyUnschedulable(pod) != "" }) {
		for _, toleration := range waiting {
			// Every pod gets the usual ones that last for a time.
			if toleration.TolerationSeconds == nil && !slices.Contains(tolerations, toleration) && len(tolerations) < maxTolerations {
				tolerations = append(tolerations, toleration)
			}
		}
	}
	if current.Annotations[remoteapi.AppliedKey] == applied && ptr.Equal(current.Spec.Replicas, wanted.Spec.Replicas) && len(tolerations) == len(had.Tolerations) {
		return nil
	}
	updated := current.DeepCopy()
	updated.Spec = *wanted.Spec.DeepCopy()
	metav1.SetMetaDataAnnotation(&updated.ObjectMeta, remoteapi.AppliedKey, applied)
	// These are the remote operator's to change.
	pod := &updated.Spec.Template.Spec
	pod.Tolerations, pod.ImagePullSecrets, pod.Containers[0].Resources = tolerations, had.ImagePullSecrets, had.Containers[0].Resources
	return updated
}

// whyUnschedulable is empty unless the scheduler has found no node for the pod.
func whyUnschedulable(pod *v1.Pod) string {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == v1.PodScheduled && condition.Reason == v1.PodReasonUnschedulable {
			return "no node takes it: " + condition.Message
		}
	}
	return ""
}

// isRunning reports whether a relay's pod can be linked to.
func isRunning(pod *v1.Pod) bool {
	return slices.ContainsFunc(pod.Status.ContainerStatuses, func(c v1.ContainerStatus) bool { return c.Name == relayName && c.State.Running != nil })
}

// isServing reports whether the mirrors lead to a relay's pod.
func isServing(pod *v1.Pod) bool {
	return pod.DeletionTimestamp == nil && slices.ContainsFunc(pod.Status.Conditions, func(c v1.PodCondition) bool {
		return c.Type == v1.PodReady && c.Status == v1.ConditionTrue
	})
}

// whyNotServing is empty if a pod of the relay serves. deployment may be nil.
func whyNotServing(deployment *appsv1.Deployment, pods []*v1.Pod) string {
	if slices.ContainsFunc(pods, isServing) {
		return ""
	}
	return cmp.Or(obstacle(deployment, pods), "it is starting")
}

// obstacle says what keeps a pod of the relay from starting, if anything does. deployment may be nil.
func obstacle(deployment *appsv1.Deployment, pods []*v1.Pod) string {
	newestFirst := func(a, b *v1.Pod) int {
		return cmp.Or(b.CreationTimestamp.Compare(a.CreationTimestamp.Time), cmp.Compare(a.Name, b.Name))
	}
	for _, pod := range slices.SortedFunc(slices.Values(pods), newestFirst) {
		if why := whyUnschedulable(pod); why != "" {
			return why
		}
		for _, container := range pod.Status.ContainerStatuses {
			switch waiting, last := container.State.Waiting, container.LastTerminationState.Terminated; {
			case waiting == nil, waiting.Reason == "ContainerCreating":
			case waiting.Reason == "CrashLoopBackOff" && last != nil:
				return strings.TrimSpace(fmt.Sprintf("its image %s keeps exiting with code %d. %s", container.Image, last.ExitCode, last.Message))
			case strings.Contains(waiting.Reason, "Image"):
				return fmt.Sprintf("its image, which VKUBELET_REMOTE_RELAY_IMAGE sets, cannot be pulled: %s: %s", waiting.Reason, waiting.Message)
			default:
				return waiting.Reason + ": " + waiting.Message
			}
		}
	}
	if deployment != nil {
		for _, condition := range deployment.Status.Conditions {
			if condition.Type == appsv1.DeploymentReplicaFailure && condition.Status == v1.ConditionTrue {
				return "its pod cannot be created: " + condition.Message
			}
		}
	}
	return ""
}
