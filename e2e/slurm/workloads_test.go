package slurm

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
)

func TestNotebooksShareAPortAndAreClosedToStrangers(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	notebook := func(name string, port int32, hostNetwork bool) *v1.Pod {
		pod := n.pod(name, fmt.Sprintf("echo %s >/tmp/index.html; httpd -h /tmp -p %d; echo serving; %s", name, port, idle))
		pod.Spec.RestartPolicy = v1.RestartPolicyAlways
		pod.Spec.HostNetwork = hostNetwork
		harness.MainOf(pod).SecurityContext = &v1.SecurityContext{RunAsUser: new(int64(1000))}
		harness.MainOf(pod).ReadinessProbe = &v1.Probe{
			ProbeHandler: v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Port: intstr.FromInt32(port)}}, PeriodSeconds: 1, TimeoutSeconds: 30,
		}
		return n.Create(pod)
	}
	private := []*v1.Pod{notebook("first", 8888, false), notebook("second", 8888, false)}
	public := notebook("public", 8889, true)

	addresses := []string{"127.0.0.1", slurmsite.ComputeIP}
	for _, pod := range private {
		pod = n.Await(pod, "be Ready", harness.Ready)
		addresses = append(addresses, pod.Status.PodIP)
		forwarded := harness.Forwarded(t, n.Command("port-forward", pod.Name, ":8888"))
		_, page := harness.Request(t, &rest.Config{Host: "http://" + forwarded, Timeout: expect.Patience}, http.MethodGet, "/")
		expect.Equal(t, "the forwarded page", page, pod.Name+"\n")
		expect.Equal(t, "exec's user, host and page", n.exec(pod, "echo $(id -u) $(hostname) $(wget -qO- 127.0.0.1:8888)"), "1000 "+pod.Name+" "+pod.Name)
		n.AwaitLogs(pod, "serving")
	}
	harness.UseTerminal(t, n.Command("exec", "-it", private[0].Name, "--", "sh", "-c", harness.TerminalScript))

	// The pod that opted out shows that the stranger's way of asking works.
	n.Await(public, "be Ready", harness.Ready)
	strangerGets := func(address string) string {
		cmd := site.CommandOnNode(t.Context(), slurmsite.Stranger(), "timeout", "5", "busybox", "wget", "-qO-", "http://"+address)
		return harness.Execute(t, cmd).Stdout
	}
	expect.Equal(t, "the stranger's page from the host's network", strangerGets("127.0.0.1:8889"), "public\n")
	slices.Sort(addresses)
	for _, address := range slices.Compact(addresses) {
		expect.Equal(t, "the stranger's page from "+address, strangerGets(address+":8888"), "")
	}
}

// The pod has the shape of an Argo Workflows step: an init container brings the executor,
// and a second container waits for the step's end and saves its result.
func TestWorkflowStepSucceeds(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.pod("step", "")
	harness.MainOf(pod).Command = []string{"/run/argo/executor", "sh", "-c", "wget -qO- 127.0.0.1:8080 | tr a-z A-Z"}
	sidecar := n.container("sidecar", "echo result >/tmp/index.html; httpd -h /tmp -p 8080; "+idle)
	sidecar.RestartPolicy = new(v1.ContainerRestartPolicyAlways)
	sidecar.StartupProbe = &v1.Probe{
		ProbeHandler: v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: intstr.FromInt32(8080)}}, PeriodSeconds: 1, FailureThreshold: 120,
	}
	pod.Spec.InitContainers = []v1.Container{
		n.container("init", `cd /run/argo; printf '#!/bin/sh\n"$@" >/run/argo/partial; mv /run/argo/partial /run/argo/result' >executor; chmod +x executor`),
		sidecar,
	}
	pod.Spec.Containers = append(pod.Spec.Containers, n.container("wait",
		"until [ -e /run/argo/result ]; do sleep 0.1; done; cat /run/argo/result >/dev/termination-log; cat /var/run/secrets/kubernetes.io/serviceaccount/token"))
	pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: "argo", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}})
	for _, c := range []*v1.Container{&pod.Spec.InitContainers[0], &pod.Spec.Containers[0], &pod.Spec.Containers[1]} {
		c.VolumeMounts = append(c.VolumeMounts, v1.VolumeMount{Name: "argo", MountPath: "/run/argo"})
	}

	pod = n.Await(n.Create(pod), "succeed", func(pod *v1.Pod) bool { return pod.Status.Phase == v1.PodSucceeded })
	for _, name := range []string{"init", "sidecar", "main", "wait"} {
		if ending := harness.Ending(harness.StatusOf(pod, name).State); ending != "Completed 0" {
			t.Fatalf("container %s is %s", name, ending)
		}
	}
	expect.Equal(t, "the step's result", harness.StatusOf(pod, "wait").State.Terminated.Message, "RESULT\n")

	// The log must outlast the job.
	n.awaitNoJobs()
	token := strings.TrimSpace(n.Kubectl("logs", pod.Name, "--container=wait"))
	review, err := n.Admin.AuthenticationV1().TokenReviews().Create(t.Context(),
		&authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token}}, metav1.CreateOptions{})
	expect.NoError(t, err)
	expect.Equal(t, "the token's pod", review.Status.User.Extra["authentication.kubernetes.io/pod-uid"], authenticationv1.ExtraValue{string(pod.UID)})
}
