package slurm

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
)

func (n node) awaitOutput(pod *v1.Pod, script, want string) {
	n.T.Helper()
	expect.Eventually(n.T, fmt.Sprintf("%q to print %q", script, want), func(context.Context) error {
		if got := n.exec(pod, script+"; true"); got != want {
			return fmt.Errorf("it prints %q", got)
		}
		return nil
	})
}

func variableFromSecret(name, secret string) v1.EnvVar {
	return v1.EnvVar{Name: name, ValueFrom: &v1.EnvVarSource{SecretKeyRef: &v1.SecretKeySelector{LocalObjectReference: harness.Ref(secret), Key: "key"}}}
}

func TestVolumesTokensAndVariablesAreKeptCurrent(t *testing.T) {
	t.Parallel()
	n := startNode(t, "VKUBELET_MAX_RESTART_BACKOFF=1s")
	n.SetConfigMap("config", map[string]string{"key": "1"})
	n.SetSecret("secret", map[string]string{"key": "1"})
	n.SetSecret("variable", map[string]string{"key": "1"})
	pod := n.pod("current", `note starts "$VARIABLE"; trap 'exit 0' TERM; until rm /scratch/exit 2>/dev/null; do sleep 0.2; done`)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod.Spec.SecurityContext = &v1.PodSecurityContext{RunAsUser: new(int64(1000)), FSGroup: new(int64(2000))}
	harness.Mount(pod, "config", harness.ConfigMapVolume("config"))
	harness.Mount(pod, "secret", v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "secret", DefaultMode: new(int32(0o400))}})
	harness.Mount(pod, "data", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
	harness.Mount(pod, "memory", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory, SizeLimit: new(resource.MustParse("1Mi"))}})
	main := harness.MainOf(pod)
	main.Env = append(main.Env, variableFromSecret("VARIABLE", "variable"),
		v1.EnvVar{Name: "IP", ValueFrom: &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: "status.podIP"}}})
	main.VolumeMounts = append(main.VolumeMounts,
		v1.VolumeMount{Name: "config", MountPath: "/etc/a file, with: signs", SubPath: "key"},
		v1.VolumeMount{Name: "secret", MountPath: "/var/run/secrets"},
		v1.VolumeMount{Name: "data", MountPath: "/config/nested", SubPathExpr: "by/$(IP)"})
	pod = n.Run(pod)

	expect.Equal(t, "the modes", n.exec(pod, "echo $(stat -Lc %a /secret/key /data /memory)"), "440 2777 3777")
	expect.Equal(t, "the file systems", n.exec(pod, "echo $(stat -fc %T /secret /dev/shm) $(stat -fc %b*%S /memory)"), "tmpfs tmpfs 256*4096")
	expect.Equal(t, "what can be written", n.exec(pod, "for d in /config /secret /config/nested; do touch $d/file 2>/dev/null && echo $d; done"), "/config/nested")
	expect.Equal(t, "the subPath of the pod's address", n.exec(pod, "ls /data/by/$(hostname -i)"), "file")

	const files = "cat /config/key /secret/key /etc/a\\ file*; ls /config/nested"
	n.SetConfigMap("config", map[string]string{"key": "2"})
	n.SetSecret("secret", map[string]string{"key": "2"})
	n.awaitOutput(pod, files, "221file")

	// A token takes eight minutes to be due, but a new agent asks for one at once.
	const token = "/var/run/secrets/kubernetes.io/serviceaccount/token"
	n.exec(pod, "cp "+token+" /data/token")
	n.Kill()
	n.Start()
	n.awaitOutput(pod, "test -s "+token+" && ! cmp -s /data/token "+token+" && echo renewed", "renewed")

	// With the agent away, only what it has pushed can give a restart today's value.
	n.SetSecret("variable", map[string]string{"key": "today"})
	manifest := filepath.Join(n.awaitJob(pod).workDir, "manifest.json")
	expect.Eventually(t, "the job to be given the variable", func(context.Context) error {
		if content, err := os.ReadFile(manifest); !strings.Contains(string(content), `"today"`) {
			return errors.Join(errors.New("its Manifest lacks it"), err)
		}
		return nil
	})

	n.Kill()
	n.Release("exit")
	expect.Equal(t, "the variable at each start", n.Notes("starts", 2), []string{"1", "today"})
	n.Start()
}

func TestContainersShareThePodsOwnNamesSysctlsAndMemory(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.pod("named", `echo $(hostname) $(hostname -f) $(cat /etc/hostname /dev/shm/file /proc/sys/net/ipv4/tcp_keepalive_time)
		grep -ho 'alias.*\|search.*' /etc/hosts /etc/resolv.conf`)
	pod.Spec.InitContainers = []v1.Container{n.container("init", "echo shared >/dev/shm/file")}
	pod.Spec.Hostname = "host"
	pod.Spec.Subdomain = "sub"
	pod.Spec.HostAliases = []v1.HostAlias{{IP: "192.0.2.1", Hostnames: []string{"alias.example"}}}
	pod.Spec.DNSPolicy = v1.DNSNone
	pod.Spec.DNSConfig = &v1.PodDNSConfig{Nameservers: []string{"127.0.0.1"}, Searches: []string{"own.example"}}
	pod.Spec.SecurityContext = &v1.PodSecurityContext{Sysctls: []v1.Sysctl{
		{Name: "net/ipv4/tcp_keepalive_time", Value: "61"}, {Name: "net.ipv4.ping_group_range", Value: "0 2147483647"},
	}}
	expect.Equal(t, "the output", n.Output(pod), "host host.sub."+n.Name+".svc.cluster.local host shared 61\nalias.example\nsearch own.example\n")
}

func TestAPodThatOutgrowsItsEmptyDirIsEvicted(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.pod("hog", "head -c 2000000 /dev/zero >/data/large; "+idle)
	harness.Mount(pod, "data", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{SizeLimit: new(resource.MustParse("1Mi"))}})
	pod = n.Await(n.Create(pod), "finish", harness.Finished)
	expect.Equal(t, "the reason", pod.Status.Reason, "Evicted")
	expect.Contains(t, "the message", pod.Status.Message, `EmptyDir volume "data"`)
}

func TestHostPathsStayInTheAllowedFolders(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	spool := filepath.Dir(slurmsite.LogDir) + "/node"
	// The operator has allowed too much: the agent's own folder is in there.
	n.Env = append(n.Env, "VKUBELET_ALLOWED_HOST_PATHS="+slurmsite.SharedDir+",/tmp,"+spool)
	n.Start()
	mounting := func(name, path string) *v1.Pod {
		pod := n.pod(name, "ls /host")
		harness.Mount(pod, "host", v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: path}})
		return n.Create(pod)
	}
	// A pod leaves a link for the next, and the compute node's /tmp is where jobs have their scratch folders.
	n.Output(n.pod("linker", "ln -s "+slurmsite.User().Home()+" /scratch/link"))
	for pod, want := range map[*v1.Pod]struct{ reason, part string }{
		mounting("outside", slurmsite.User().Home()): {"UnsupportedField", "hostPath.path"},
		mounting("shared", n.shared):                 {"UnsupportedField", "overlaps"},
		mounting("linked", n.scratch+"/link"):        {"FailedMount", "symbolic link"},
		mounting("spool", spool):                     {"FailedMount", "overlaps"},
		mounting("others", "/tmp/vkubelet_1_a_1"):    {"FailedMount", "overlaps"},
	} {
		expect.Contains(t, "the event of pod "+pod.Name, n.AwaitEvent(pod, want.reason).Message, want.part)
	}
}

func TestASecretIsNowhereThatOthersCanLook(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	value := rand.Text()
	n.SetSecret("secret", map[string]string{"key": value})
	pod := n.pod("keeper", idle)
	harness.Mount(pod, "secret", harness.SecretVolume("secret"))
	main := harness.MainOf(pod)
	main.Env = append(main.Env, variableFromSecret("KEY", "secret"))
	main.VolumeMounts = append(main.VolumeMounts, v1.VolumeMount{Name: "secret", MountPath: "/key", SubPath: "key"})
	pod = n.Run(pod)
	expect.Equal(t, "what the container has", n.exec(pod, "echo $KEY $(cat /secret/key /key)"), value+" "+value+value)
	harness.Follow(t, n.Command("exec", pod.Name, "--", "sh", "-c", "echo exec; sleep 600")).Await(t, "exec")

	onNode := func(as slurmsite.Account, script string) string {
		return harness.Execute(t, site.CommandOnNode(t.Context(), as, "sh", "-c", script)).Stdout
	}
	job := n.awaitJob(pod)
	seen := onNode(slurmsite.Stranger(), "cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ /proc/[0-9]*/mountinfo; scontrol show job "+job.id)
	expect.Contains(t, "what the stranger sees", seen, "sleep\x00600", "/secret", job.workDir)
	expect.Equal(t, "the stranger sees the Secret", strings.Contains(seen, value), false)
	expect.Equal(t, "the files that the stranger can read", onNode(slurmsite.Stranger(), "find "+n.shared+" /tmp/vkubelet_* /dev/shm -type f -readable"), "")

	// Slurm's administrators read each job's script and environment, and the node's disks.
	records := filepath.Dir(slurmsite.LogDir)
	holding := func(text string) string {
		return onNode(slurmsite.Admin(), fmt.Sprintf("grep -rlF -D skip %s %[2]s/controller %[2]s/node %[2]s/log /tmp /dev/shm", text, records))
	}
	expect.Eventually(t, "the controller to save the job", func(context.Context) error {
		if files := holding(job.workDir); !strings.Contains(files, records+"/controller") {
			return fmt.Errorf("only these name its folder: %s", files)
		}
		return nil
	})
	expect.Equal(t, "the records that hold the Secret", holding(value), "")

	// The spec does not show that $(key) is a Secret's.
	exposing := n.pod("exposing", "")
	harness.MainOf(exposing).EnvFrom = []v1.EnvFromSource{{SecretRef: &v1.SecretEnvSource{LocalObjectReference: harness.Ref("secret")}}}
	harness.MainOf(exposing).Args = []string{"--password=$(key)"}
	exposing = n.Await(n.Create(exposing), "wait", harness.Waiting("CreateContainerConfigError"))
	expect.Contains(t, "why it waits", harness.StatusOf(exposing, "main").State.Waiting.Message, "command line", "mount the Secret")
}
