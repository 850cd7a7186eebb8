package e2e

import (
	"net"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// environment runs the pod with `env` as its command.
func environment(n *harness.Node, pod *v1.Pod) map[string]string {
	n.T.Helper()
	harness.MainOf(pod).Command = []string{"env"}
	vars := map[string]string{}
	for line := range strings.Lines(n.Output(pod)) {
		name, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), "=")
		vars[name] = value
	}
	return vars
}

func TestEnvComesFromEverySource(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	n.SetConfigMap("config", map[string]string{"COLOUR": "red", "SHAPE": "round"})
	n.SetSecret("secret", map[string]string{"KEY": "hidden"})
	pod := n.Pod("env", "")
	pod.Labels, pod.Annotations = map[string]string{"app": "web"}, map[string]string{"note": "a b"}
	harness.MainOf(pod).EnvFrom = []v1.EnvFromSource{
		{ConfigMapRef: &v1.ConfigMapEnvSource{LocalObjectReference: harness.Ref("config")}},
		{Prefix: "S_", SecretRef: &v1.SecretEnvSource{LocalObjectReference: harness.Ref("secret")}},
		{SecretRef: &v1.SecretEnvSource{LocalObjectReference: harness.Ref("missing"), Optional: new(true)}},
	}
	harness.MainOf(pod).Env = []v1.EnvVar{
		{Name: "SHAPE", Value: "square"},
		{Name: "EXPANDED", Value: "$(COLOUR) $(SHAPE) $$(COLOUR) $(UNKNOWN) `id`"},
		configVar("FROM_CONFIG", "config", "COLOUR", false),
		configVar("ABSENT", "config", "missing", true),
		secretVar("FROM_SECRET", "secret", "KEY"),
		fieldVar("NAME", "metadata.name"), fieldVar("NAMESPACE", "metadata.namespace"), fieldVar("POD_UID", "metadata.uid"),
		fieldVar("LABEL", "metadata.labels['app']"), fieldVar("ANNOTATION", "metadata.annotations['note']"),
		fieldVar("NODE", "spec.nodeName"), fieldVar("ACCOUNT", "spec.serviceAccountName"),
		fieldVar("HOST_IP", "status.hostIP"), fieldVar("HOST_IPS", "status.hostIPs"), fieldVar("POD_IPS", "status.podIPs"),
	}
	vars := environment(n, pod)
	for name, want := range map[string]string{
		"COLOUR": "red", "SHAPE": "square", "S_KEY": "hidden", "EXPANDED": "red square $(COLOUR) $(UNKNOWN) `id`",
		"FROM_CONFIG": "red", "FROM_SECRET": "hidden",
		"NAME": "env", "NAMESPACE": n.Name, "POD_UID": string(n.Get(pod).UID), "LABEL": "web", "ANNOTATION": "a b",
		"NODE": n.Name, "ACCOUNT": "default", "HOST_IP": "127.0.0.1", "HOST_IPS": "127.0.0.1", "POD_IPS": "127.0.0.1",
	} {
		expect.Equal(t, name, vars[name], want)
	}
	_, set := vars["ABSENT"]
	expect.Equal(t, "a missing optional key is set", set, false)
}

func TestPitfallPodIPResourceFieldsAndVariablesInArgsResolve(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t, "VKUBELET_CPU=4")
	pod := requesting(n.Pod("resolved", ""), "memory", "64Mi")
	harness.MainOf(pod).Env = []v1.EnvVar{
		{Name: "PROGRAM", Value: "printf"},
		fieldVar("IP", "status.podIP"),
		resourceVar("MEMORY", "limits.memory", "1Mi"),
		resourceVar("CPU", "limits.cpu", "1m"), // With no limit, the node's allocatable.
	}
	harness.MainOf(pod).Command = []string{"$(PROGRAM)", "[%s]"}
	harness.MainOf(pod).Args = []string{"$(IP)", "$(MEMORY) MiB", "$(CPU)", "$$(IP)", "$(UNKNOWN)", "; $HOME *"}
	expect.Equal(t, "output", n.Output(pod), "[127.0.0.1][64 MiB][4000][$(IP)][$(UNKNOWN)][; $HOME *]")
}

func TestEnvIsResolvedAgainAtEachStart(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	n.SetConfigMap("config", map[string]string{"value": "old"})
	pod := n.Pod("again", `note "$VALUE" yes; [ "$VALUE" = new ]`)
	pod.Spec.RestartPolicy = v1.RestartPolicyOnFailure
	harness.MainOf(pod).Env = append(harness.MainOf(pod).Env, configVar("VALUE", "config", "value", false))
	pod = n.Create(pod)
	n.Notes("old", 1)
	n.SetConfigMap("config", map[string]string{"value": "new"})
	expect.Equal(t, "phase", n.Await(pod, "finish", harness.Finished).Status.Phase, v1.PodSucceeded)
}

func TestEnvLinksServicesAndPointsAtTheAPIServerItself(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t)
	service, err := n.Admin.CoreV1().Services(n.Name).Create(t.Context(), &v1.Service{
		ObjectMeta: harness.Named("my-db"), Spec: v1.ServiceSpec{Ports: []v1.ServicePort{{Name: "sql", Port: 5432}}},
	}, metav1.CreateOptions{})
	expect.NoError(t, err)
	n.Start()
	host, port, err := net.SplitHostPort(n.Proxy.Address)
	expect.NoError(t, err)

	vars := environment(n, n.Pod("linked", ""))
	for name, want := range map[string]string{
		"MY_DB_SERVICE_HOST": service.Spec.ClusterIP, "MY_DB_SERVICE_PORT_SQL": "5432",
		"MY_DB_PORT":              "tcp://" + service.Spec.ClusterIP + ":5432",
		"KUBERNETES_SERVICE_HOST": host, "KUBERNETES_SERVICE_PORT": port,
	} {
		expect.Equal(t, name, vars[name], want)
	}

	unlinked := n.Pod("unlinked", "")
	unlinked.Spec.EnableServiceLinks = new(false)
	vars = environment(n, unlinked)
	expect.Equal(t, "a link without enableServiceLinks", vars["MY_DB_SERVICE_HOST"], "")
	expect.Equal(t, "the API server's port without enableServiceLinks", vars["KUBERNETES_SERVICE_PORT"], port)
}

func TestPitfallMissingConfigMapMakesThePodWaitNotFail(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	env := n.Pod("env", `echo "$VALUE"`)
	harness.MainOf(env).Env = []v1.EnvVar{configVar("VALUE", "late", "key", false)}
	volume := n.Pod("volume", "cat late/key; echo")
	harness.Mount(volume, "late", harness.ConfigMapVolume("late"))
	env, volume = n.Create(env), n.Create(volume)

	env = n.Await(env, "wait", harness.Waiting("CreateContainerConfigError"))
	expect.Contains(t, "the reason", harness.StatusOf(env, "main").State.Waiting.Message, `"late" not found`)
	expect.Contains(t, "the event", n.AwaitEvent(env, "Failed").Message, "late")
	n.Await(volume, "wait", harness.Waiting("ContainerCreating"))
	expect.Contains(t, "the event", n.AwaitEvent(volume, "FailedMount").Message, "late")

	n.SetConfigMap("late", map[string]string{"key": "at last"})
	for _, pod := range []*v1.Pod{env, volume} {
		expect.Equal(t, "phase", n.Await(pod, "finish", harness.Finished).Status.Phase, v1.PodSucceeded)
		expect.Equal(t, "logs", n.Logs(pod), "at last\n")
	}
}

func TestEnvComesFromAFileThatAnInitContainerWrote(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	reading := func(name, prepare string) *v1.Pod {
		pod := n.Pod(name, "")
		pod.Spec.InitContainers = []v1.Container{n.Container("init", "cd env; "+prepare)}
		harness.Mount(pod, "env", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
		harness.MainOf(pod).Env = []v1.EnvVar{{Name: "WORD", ValueFrom: &v1.EnvVarSource{
			FileKeyRef: &v1.FileKeySelector{VolumeName: "env", Path: "vars", Key: "KEY"},
		}}}
		return pod
	}
	refused := map[*v1.Pod]string{
		n.Create(reading("fifo", "mkfifo vars")):                                     "not a regular file",
		n.Create(reading("link", `note out KEY=outside; ln -s "$SCRATCH/out" vars`)): "escapes",
	}
	expect.Equal(t, "the variable", environment(n, reading("plain", `echo "KEY='a b'" >real; ln -s real vars`))["WORD"], "a b")
	for pod, want := range refused {
		waiting := harness.StatusOf(n.Await(pod, "wait", harness.Waiting("CreateContainerConfigError")), "main").State.Waiting
		expect.Contains(t, "the message", waiting.Message, want)
	}
}
