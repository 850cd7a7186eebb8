package soak

import (
	"context"
	"fmt"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/vkubelet/vkubelet/e2e/harness"
)

// resident is a kind of pod that lives through all of a round's faults.
type resident string

const (
	probedByExec resident = "exec"
	probedByHTTP resident = "http"
	// noisy floods its log and hangs its probe when told to.
	noisy resident = "noisy"
)

// stormy is a ConfigMap that each resident mounts.
const stormy = "stormy"

// moveIn returns once the pod is Ready.
func (s *story) moveIn(kind resident) {
	template := s.freshTemplate(v1.RestartPolicyAlways, behaviour{ticks: forever}, false)
	if main := &template.Spec.Containers[0]; kind == noisy {
		main.Env = append(main.Env, v1.EnvVar{Name: "NOISY", Value: "yes"})
		main.ReadinessProbe = probe(execHandler(`[ ! -e "$SCRATCH/hang" ] || { sleep 600 & sleep 600; }`))
		main.ReadinessProbe.TimeoutSeconds = 1
	} else {
		s.addProbes(&template, kind == probedByExec)
	}
	pod := &v1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec}
	pod.Spec.TerminationGracePeriodSeconds = new(int64(1))
	harness.Mount(pod, stormy, harness.ConfigMapVolume(stormy))
	s.createPod(pod)
	s.await(1, "become Ready", harness.Ready)
}

// moveOut expects the pod to be running and Ready after the faults, with its volumes up to date.
func (s *story) moveOut(kind resident) {
	var latest string
	s.step("update the stormy ConfigMap", func() (err error) {
		latest, err = s.updateStormy(s.ctx)
		return err
	})
	// Other residents update it too, and only ever to a greater number.
	check := fmt.Sprintf(`[ "$(cat "$CONTAINER_SANDBOX_MOUNT_POINT/%s/update")" -ge %s ] && echo fresh`, stormy, latest)
	s.step("see its ConfigMap's last update", func() error {
		if got := s.exec(check, ""); got.stdout != "fresh\n" {
			return lazily(func() string { return fmt.Sprintf("the check gives %+v:\n%s", got, s.describeStory()) })
		}
		return nil
	})
	s.await(1, "be Ready again", harness.Ready)
	if kind != noisy {
		s.readLogs()
	}
	s.deletePods(false)
}

func (s *story) describeStory() (text string) {
	for _, pod := range s.livePods(s.name) {
		text += s.describe(pod)
	}
	return text
}

// updateStormy returns the number that it wrote.
func (n *node) updateStormy(ctx context.Context) (string, error) {
	n.updating.Lock()
	defer n.updating.Unlock()
	n.updates++
	number := fmt.Sprint(n.updates)
	_, err := n.Admin.CoreV1().ConfigMaps(n.Name).Update(ctx,
		&v1.ConfigMap{ObjectMeta: harness.Named(stormy), Data: map[string]string{"update": number}}, metav1.UpdateOptions{})
	return number, err
}

// addProbes gives main probes that cannot fail, and of which one failure would show. One of
// readiness and liveness is probed by exec, and the other by HTTP.
func (s *story) addProbes(template *v1.PodTemplateSpec, readyByExec bool) {
	main := &template.Spec.Containers[0]
	if s.provider == containerProvider {
		main.Env = append(main.Env, v1.EnvVar{Name: "SERVES", Value: "yes"})
	}
	byHTTP := v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Path: "/tag", Port: intstr.FromInt32(s.probePort)}}
	main.StartupProbe, main.ReadinessProbe, main.LivenessProbe = probe(byHTTP), probe(byHTTP), probe(execHandler("true"))
	main.StartupProbe.FailureThreshold = forever
	if readyByExec {
		main.ReadinessProbe, main.LivenessProbe = main.LivenessProbe, main.ReadinessProbe
	}
	template.Labels[healthyLabel] = "yes"
}

// probe has a timeout that no slow machine reaches.
func probe(handler v1.ProbeHandler) *v1.Probe {
	return &v1.Probe{ProbeHandler: handler, PeriodSeconds: 1, TimeoutSeconds: 600, FailureThreshold: 1}
}

func execHandler(script string) v1.ProbeHandler {
	return v1.ProbeHandler{Exec: harness.Hook(script).Exec}
}
