package e2e

import (
	"net"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// environment runs the pod with `env` as its command.
func (n *node) environment(pod *v1.Pod) map[string]string {
	n.t.Helper()
	mainOf(pod).Command = []string{"env"}
	vars := map[string]string{}
	for line := range strings.Lines(n.output(pod)) {
		name, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), "=")
		vars[name] = value
	}
	return vars
}

func fieldVar(name, path string) v1.EnvVar {
	return v1.EnvVar{Name: name, ValueFrom: &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: path}}}
}

func resourceVar(name, field, divisor string) v1.EnvVar {
	return v1.EnvVar{Name: name, ValueFrom: &v1.EnvVarSource{
		ResourceFieldRef: &v1.ResourceFieldSelector{Resource: field, Divisor: resource.MustParse(divisor)},
	}}
}

func configVar(name, configMap, key string, optional bool) v1.EnvVar {
	return v1.EnvVar{Name: name, ValueFrom: &v1.EnvVarSource{
		ConfigMapKeyRef: &v1.ConfigMapKeySelector{LocalObjectReference: ref(configMap), Key: key, Optional: &optional},
	}}
}

func TestEnvComesFromEverySource(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	n.setConfigMap("config", map[string]string{"COLOUR": "red", "SHAPE": "round"})
	n.setSecret("secret", map[string]string{"KEY": "hidden"})
	pod := n.pod("env", "")
	pod.Labels, pod.Annotations = map[string]string{"app": "web"}, map[string]string{"note": "a b"}
	mainOf(pod).EnvFrom = []v1.EnvFromSource{
		{ConfigMapRef: &v1.ConfigMapEnvSource{LocalObjectReference: ref("config")}},
		{Prefix: "S_", SecretRef: &v1.SecretEnvSource{LocalObjectReference: ref("secret")}},
		{SecretRef: &v1.SecretEnvSource{LocalObjectReference: ref("missing"), Optional: new(true)}},
	}
	mainOf(pod).Env = []v1.EnvVar{
		{Name: "SHAPE", Value: "square"},
		{Name: "EXPANDED", Value: "$(COLOUR) $(SHAPE) $$(COLOUR) $(UNKNOWN) `id`"},
		configVar("FROM_CONFIG", "config", "COLOUR", false),
		configVar("ABSENT", "config", "missing", true),
		{Name: "FROM_SECRET", ValueFrom: &v1.EnvVarSource{SecretKeyRef: &v1.SecretKeySelector{LocalObjectReference: ref("secret"), Key: "KEY"}}},
		fieldVar("NAME", "metadata.name"), fieldVar("NAMESPACE", "metadata.namespace"), fieldVar("POD_UID", "metadata.uid"),
		fieldVar("LABEL", "metadata.labels['app']"), fieldVar("ANNOTATION", "metadata.annotations['note']"),
		fieldVar("NODE", "spec.nodeName"), fieldVar("ACCOUNT", "spec.serviceAccountName"),
		fieldVar("HOST_IP", "status.hostIP"), fieldVar("HOST_IPS", "status.hostIPs"), fieldVar("POD_IPS", "status.podIPs"),
	}
	vars := n.environment(pod)
	for name, want := range map[string]string{
		"COLOUR": "red", "SHAPE": "square", "S_KEY": "hidden", "EXPANDED": "red square $(COLOUR) $(UNKNOWN) `id`",
		"FROM_CONFIG": "red", "FROM_SECRET": "hidden",
		"NAME": "env", "NAMESPACE": n.Name, "POD_UID": string(n.get(pod).UID), "LABEL": "web", "ANNOTATION": "a b",
		"NODE": n.Name, "ACCOUNT": "default", "HOST_IP": "127.0.0.1", "HOST_IPS": "127.0.0.1", "POD_IPS": "127.0.0.1",
	} {
		equal(t, name, vars[name], want)
	}
	_, set := vars["ABSENT"]
	equal(t, "a missing optional key is set", set, false)
}

func TestPitfallPodIPResourceFieldsAndVariablesInArgsResolve(t *testing.T) {
	t.Parallel()
	n := startNode(t, "VKUBELET_CPU=4")
	pod := requesting(n.pod("resolved", ""), "memory", "64Mi")
	mainOf(pod).Env = []v1.EnvVar{
		{Name: "PROGRAM", Value: "printf"},
		fieldVar("IP", "status.podIP"),
		resourceVar("MEMORY", "limits.memory", "1Mi"),
		resourceVar("CPU", "limits.cpu", "1m"), // With no limit, the node's allocatable.
	}
	mainOf(pod).Command = []string{"$(PROGRAM)", "[%s]"}
	mainOf(pod).Args = []string{"$(IP)", "$(MEMORY) MiB", "$(CPU)", "$$(IP)", "$(UNKNOWN)", "; $HOME *"}
	equal(t, "output", n.output(pod), "[127.0.0.1][64 MiB][4000][$(IP)][$(UNKNOWN)][; $HOME *]")
}

func TestEnvIsResolvedAgainAtEachStart(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	n.setConfigMap("config", map[string]string{"value": "old"})
	pod := n.pod("again", `note "$VALUE" yes; [ "$VALUE" = new ]`)
	pod.Spec.RestartPolicy = v1.RestartPolicyOnFailure
	mainOf(pod).Env = append(mainOf(pod).Env, configVar("VALUE", "config", "value", false))
	pod = n.create(pod)
	n.notes("old", 1)
	n.setConfigMap("config", map[string]string{"value": "new"})
	equal(t, "phase", n.await(pod, "finish", finished).Status.Phase, v1.PodSucceeded)
}

func TestEnvLinksServicesAndPointsAtTheAPIServerItself(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	service, err := n.admin.CoreV1().Services(n.Name).Create(t.Context(), &v1.Service{
		ObjectMeta: named("my-db"), Spec: v1.ServiceSpec{Ports: []v1.ServicePort{{Name: "sql", Port: 5432}}},
	}, metav1.CreateOptions{})
	check(t, err)
	n.start()
	host, port, err := net.SplitHostPort(n.proxy.address)
	check(t, err)

	vars := n.environment(n.pod("linked", ""))
	for name, want := range map[string]string{
		"MY_DB_SERVICE_HOST": service.Spec.ClusterIP, "MY_DB_SERVICE_PORT_SQL": "5432",
		"MY_DB_PORT":              "tcp://" + service.Spec.ClusterIP + ":5432",
		"KUBERNETES_SERVICE_HOST": host, "KUBERNETES_SERVICE_PORT": port,
	} {
		equal(t, name, vars[name], want)
	}

	unlinked := n.pod("unlinked", "")
	unlinked.Spec.EnableServiceLinks = new(false)
	vars = n.environment(unlinked)
	equal(t, "a link without enableServiceLinks", vars["MY_DB_SERVICE_HOST"], "")
	equal(t, "the API server's port without enableServiceLinks", vars["KUBERNETES_SERVICE_PORT"], port)
}

func TestPitfallMissingConfigMapMakesThePodWaitNotFail(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	env := n.pod("env", `echo "$VALUE"`)
	mainOf(env).Env = []v1.EnvVar{configVar("VALUE", "late", "key", false)}
	volume := n.pod("volume", "cat late/key; echo")
	mount(volume, "late", configMapVolume("late"))
	env, volume = n.create(env), n.create(volume)

	env = n.await(env, "wait", waiting("CreateContainerConfigError"))
	contains(t, "the reason", statusOf(env, "main").State.Waiting.Message, `"late" not found`)
	contains(t, "the event", n.awaitEvent(env, "Failed").Message, "late")
	n.await(volume, "wait", waiting("ContainerCreating"))
	contains(t, "the event", n.awaitEvent(volume, "FailedMount").Message, "late")

	n.setConfigMap("late", map[string]string{"key": "at last"})
	for _, pod := range []*v1.Pod{env, volume} {
		equal(t, "phase", n.await(pod, "finish", finished).Status.Phase, v1.PodSucceeded)
		equal(t, "logs", n.logs(pod), "at last\n")
	}
}
