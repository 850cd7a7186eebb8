package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/agent/offline"
	"github.com/vkubelet/vkubelet/agent/pods/static"
	"github.com/vkubelet/vkubelet/provider"
)

const (
	checkStatic  checkName = "static pods"
	checkKey     checkName = "offline key"
	checkOffline checkName = "offline pods"

	// namesWidth is where a list of pods goes on to the next line.
	namesWidth = 90
)

// checkEdge says what would run on this host with no API server.
func (d *doctor) checkEdge() {
	if !d.config.Kind.Capabilities.HostLocal {
		return
	}
	staticPods := d.checkStaticPods()
	if !d.skipIfWrong([]string{"VKUBELET_OFFLINE_SECRETS"}, checkKey) {
		d.run(checkKey, d.judgeOfflineKey)
	}
	needed := []string{"VKUBELET_STATE_DIR", "VKUBELET_NAMESPACE", "VKUBELET_OFFLINE_PODS", "VKUBELET_OFFLINE_SECRETS"}
	switch {
	case d.skipIfWrong(needed, checkOffline):
	case d.state == nil:
		d.skip(stateFirst, checkOffline)
	default:
		d.checkOfflinePods(staticPods)
	}
}

// checkStaticPods returns those that the provider is not known to refuse.
func (d *doctor) checkStaticPods() []*v1.Pod {
	path := string(d.config.StaticPodPath)
	if path == "" || d.skipIfWrong([]string{"VKUBELET_STATIC_POD_PATH", "VKUBELET_NODE_NAME"}, checkStatic) {
		return nil
	}
	return examine(d, checkStatic, func(context.Context) (accepted []*v1.Pod, found findings) {
		pods, problems := static.Check(path, d.config.NodeName)
		for _, problem := range problems {
			found = append(found, checkStatic.WarnWith(problem, "correct that; the agent notices by itself"))
		}
		for _, pod := range pods {
			if err := d.refusalOf(pod); err != nil {
				found = append(found, checkStatic.Warn("the %s provider refuses %s: %v", d.config.Provider, nameOf(pod), err).
					Fix("change its manifest; the agent notices by itself"))
			} else {
				accepted = append(accepted, pod)
			}
		}
		if len(accepted) > 0 || found == nil {
			found = slices.Insert(found, 0, checkStatic.OK("%d in %s", len(accepted), path).list(accepted))
		}
		return accepted, found
	})
}

func (d *doctor) refusalOf(pod *v1.Pod) error {
	if checker, ok := d.config.ProviderSettings.(provider.PodChecker); ok {
		return checker.CheckPod(pod)
	}
	return nil
}

func (d *doctor) judgeOfflineKey(ctx context.Context) findings {
	const otherwise = "run `sudo " + programName + " offline-key`"
	switch kept, err := d.config.CheckOfflineKey(ctx); {
	case errors.Is(err, fs.ErrPermission):
		return findings{checkKey.Skip("only root may read it").Run("sudo " + programName + " doctor")}
	case err != nil && d.config.OfflineSecrets:
		return findings{checkKey.FailWith(err, otherwise)}
	case err != nil:
		return findings{checkKey.WarnWith(err, otherwise)}
	case d.config.OfflineSecrets:
		return findings{checkKey.OK("the key is %s", kept)}
	}
	return nil
}

// checkOfflinePods judges the node's pods, or the last known ones if the API server does not list them.
func (d *doctor) checkOfflinePods(staticPods []*v1.Pod) {
	c := d.config
	if c.OfflinePods == config.OfflineNone {
		d.report(checkOffline.OK("only static pods come back with no API server, as VKUBELET_OFFLINE_PODS is none"))
		return
	}
	var bound *v1.PodList
	if d.cluster != nil {
		bound = examine(d, checkOffline, func(ctx context.Context) (*v1.PodList, findings) {
			list, err := d.cluster.client.CoreV1().Pods(c.Namespace).List(ctx, metav1.ListOptions{FieldSelector: onNode(c.NodeName)})
			if err != nil {
				return nil, findings{checkOffline.Skip("cannot list the node's pods, so the last known ones are judged: %v", err)}
			}
			return list, nil
		})
	}
	d.run(checkOffline, func(context.Context) findings {
		store, err := offline.Inspect(string(c.StateDir), c.OfflinePods, c.OfflineSecrets)
		if err != nil {
			return findings{checkOffline.Skip("%v", err)}
		}
		pods, which := store.Pods(), "last known pods"
		if bound != nil {
			pods, which = nil, "pods"
			for i := range bound.Items {
				pods = append(pods, &bound.Items[i])
			}
		}
		pods = append(slices.DeleteFunc(pods, isMirrorOrEnding), staticPods...)
		network, _ := c.ProviderSettings.(provider.NetworkChecker)
		volumes, _ := c.ProviderSettings.(provider.VolumeChecker)
		return judgeOffline(pods, which, func(pod *v1.Pod) error {
			if why := whyNotBack(pod, store, network); why != nil || volumes == nil {
				return why
			}
			return store.CheckVolumes(pod, func(volume *v1.Volume, bound *v1.PersistentVolume) error {
				return volumes.CheckVolumeOffline(string(c.StateDir), pod, volume, bound)
			})
		})
	})
}

// isMirrorOrEnding reports whether nobody expects the pod to come back. A mirror pod's static pod is judged in its place.
func isMirrorOrEnding(pod *v1.Pod) bool {
	_, isMirror := pod.Annotations[v1.MirrorPodAnnotationKey]
	return isMirror || pod.DeletionTimestamp != nil || provider.IsTerminal(pod.Status.Phase)
}

// whyNotBack is nil for a pod that would run again after a reboot with no API server. network is nil if every pod has the host's.
func whyNotBack(pod *v1.Pod, store *offline.Store, network provider.NetworkChecker) error {
	// This comes first, as the remedies of the other reasons would not help such a pod.
	if slices.ContainsFunc(pod.Spec.Containers, func(c v1.Container) bool {
		return ptr.Deref(c.RestartPolicy, v1.ContainerRestartPolicy(pod.Spec.RestartPolicy)) == v1.ContainerRestartPolicyNever
	}) {
		return errors.New("it has restartPolicy Never, and such a container never runs twice")
	}
	if why := store.WhyHeld(pod); why != nil || network == nil || pod.Spec.HostNetwork {
		return why
	}
	if network.UsesNetworkAddOn() {
		return fmt.Errorf("it needs the network add-on, which needs the API server; %w",
			provider.Fix("give it hostNetwork: true, or set VKUBELET_POD_NETWORK=bridge"))
	}
	if node := store.Node(); node == nil || len(node.Spec.PodCIDRs) == 0 {
		return fmt.Errorf("it needs an address, and no pod CIDR of the Node is on record; %w", provider.Fix("give it hostNetwork: true, or join a cluster"))
	}
	return nil
}

// judgeOffline makes one finding for each reason. They are only warnings, as most pods are meant to move to another node.
func judgeOffline(pods []*v1.Pod, which string, reasonOf func(*v1.Pod) error) findings {
	if len(pods) == 0 {
		return findings{checkOffline.OK("there are no %s to bring back after a reboot with no API server", which)}
	}
	type group struct {
		reason error
		pods   []*v1.Pod
	}
	held, back := map[string]group{}, 0
	for _, pod := range pods {
		if reason := reasonOf(pod); reason != nil {
			held[reason.Error()] = group{reason, append(held[reason.Error()].pods, pod)}
		} else {
			back++
		}
	}
	var found findings
	if back > 0 {
		found = append(found, checkOffline.OK("%d of %d %s would come back after a reboot with no API server", back, len(pods), which))
	}
	for _, text := range slices.Sorted(maps.Keys(held)) {
		cause, fix := splitFix(held[text].reason)
		warning := checkOffline.Warn("%d of %d %s would not come back, each because %s", len(held[text].pods), len(pods), which, cause).list(held[text].pods)
		if fix != "" {
			warning = warning.Fix("%s", fix)
		}
		found = append(found, warning)
	}
	return found
}

// list adds the pods' names, several to a line.
func (f finding) list(pods []*v1.Pod) finding {
	var names []string
	for _, pod := range pods {
		names = append(names, nameOf(pod))
	}
	slices.Sort(names)
	for len(names) > 0 {
		count := 1
		for count < len(names) && len(strings.Join(names[:count+1], " ")) <= namesWidth {
			count++
		}
		f = f.advise("%s", strings.Join(names[:count], " "))
		names = names[count:]
	}
	return f
}

func nameOf(pod *v1.Pod) string { return pod.Namespace + "/" + pod.Name }
