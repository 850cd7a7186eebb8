package container

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/registry"
)

// wrapper writes a program that works as nvidia-container-runtime does: on create it rewrites the
// configuration, and then it turns into the runtime that it finds on PATH. It notes its calls.
func (n node) wrapper(name string) string {
	n.T.Helper()
	runtime := "runc"
	if asked := os.Getenv("VKUBELET_OCI_RUNTIME"); asked != "" {
		runtime = filepath.Base(asked)
	} else if _, err := exec.LookPath(runtime); err != nil {
		runtime = "crun"
	}
	path := n.write("bin/"+name, fmt.Sprintf(`#!/bin/sh
echo "$*" >>"$0.calls"
case "$*" in *" create "*) sed -i s/GPU=asked/GPU=%s/ config.json; esac
exec %s "$@"
`, name, runtime))
	expect.NoError(n.T, os.Chmod(path, 0o755))
	return path
}

// setClass makes or replaces a RuntimeClass, whose name it returns.
func (n node) setClass(name, handler string, overhead v1.ResourceList) *string {
	n.T.Helper()
	class := &nodev1.RuntimeClass{ObjectMeta: harness.Named(n.Name + "-" + name), Handler: handler}
	if overhead != nil {
		class.Overhead = &nodev1.Overhead{PodFixed: overhead}
	}
	n.Kubectl("delete", "runtimeclass", class.Name, "--ignore-not-found")
	_, err := n.Admin.NodeV1().RuntimeClasses().Create(n.T.Context(), class, metav1.CreateOptions{})
	expect.NoError(n.T, err)
	return &class.Name
}

// handled is a pod that asks its handler for a GPU.
func (n node) handled(class *string, script string) *v1.Pod {
	pod := n.pod(script)
	pod.Spec.RuntimeClassName = class
	harness.MainOf(pod).Env = append(harness.MainOf(pod).Env, v1.EnvVar{Name: "GPU", Value: "asked"})
	return pod
}

func (n node) awaitEventText(pod *v1.Pod, reason, text string) {
	n.T.Helper()
	n.Events.Await(n.T, reason+" with "+text, func(v harness.Version[*v1.Event]) bool {
		return v.Object.InvolvedObject.UID == pod.UID && v.Object.Reason == reason && strings.Contains(v.Object.Message, text)
	})
}

func fromImage(reference string, policy v1.PullPolicy) v1.VolumeSource {
	return v1.VolumeSource{Image: &v1.ImageVolumeSource{Reference: reference, PullPolicy: policy}}
}

func fromFile(name, path string, optional bool) v1.EnvVar {
	return v1.EnvVar{Name: name, ValueFrom: &v1.EnvVarSource{
		FileKeyRef: &v1.FileKeySelector{VolumeName: "env", Path: path, Key: name, Optional: &optional},
	}}
}

// pushData pushes an image that has nothing but the files.
func pushData(t *testing.T, tagged string, files registry.Files) string {
	t.Helper()
	layer, err := files.Gzip()
	expect.NoError(t, err)
	image, err := registry.Image(registry.Config{}, layer)
	expect.NoError(t, err)
	return pushAs(t, tagged, image)
}

// crashes ends a script, until the test releases "crash".
const crashes = `; trap 'exit 0' TERM; await crash; rm "$SCRATCH/crash"; exit 3`

func TestAPodWithAHandlerAnImageVolumeAndAnEnvFile(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	first := n.wrapper("first")
	n.Env = append(n.Env, "VKUBELET_RUNTIME_HANDLERS=gpu="+first+",lost="+n.path("bin/lost"))
	n.Start()
	var names []string
	for _, handler := range n.Object().Status.RuntimeHandlers {
		names = append(names, handler.Name)
	}
	expect.Contains(t, "the Node's handlers", strings.Join(names, " "), " gpu lost runc")

	data := pushData(t, n.Name+":1", registry.Files{"/models/name": registry.Text("one"), "/tool": {Data: []byte("#!/bin/sh\necho ran")}})
	pod := n.handled(n.setClass("gpu", "gpu", amounts("100m", "32Mi")),
		`note runs "$GPU:$GREETING:${ABSENT-unset}:$(cat /models/name):$(/data/tool):$(touch /data/new 2>&1 | grep -o Read-only)"`+crashes)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod.Spec.InitContainers = []v1.Container{n.container("init", `echo "WORD='$(cat /data/models/name)'" >/env/vars`)}
	harness.Mount(pod, "env", emptyDir())
	harness.Mount(pod, "data", fromImage(data, v1.PullAlways))
	main := harness.MainOf(pod)
	main.VolumeMounts = append(main.VolumeMounts, v1.VolumeMount{Name: "data", MountPath: "/models", SubPath: "models"})
	main.Env = append(main.Env, fromFile("WORD", "vars", false), fromFile("ABSENT", "none", true), v1.EnvVar{Name: "GREETING", Value: "hello-$(WORD)"})
	main.Resources.Limits = amounts("200m", "64Mi")
	pod.Spec.InitContainers[0].Resources = main.Resources
	pod = n.Run(pod)
	unknown := n.Create(n.handled(n.setClass("later", "later", nil), `echo "$GPU"`))
	lost := n.Create(n.handled(n.setClass("lost", "lost", nil), `echo "$GPU"`))

	expect.Equal(t, "the first run", n.Notes("runs", 1), []string{"first:hello-one:unset:one:ran:Read-only"})
	expect.Equal(t, "the pod's limit, with its overhead", n.memoryLimit("pod"+string(pod.UID)), fmt.Sprint(96<<20))
	n.awaitEventText(unknown, "FailedCreatePodSandBox", `no runtime for "later" is configured`)
	n.awaitEventText(lost, "FailedCreatePodSandBox", "bin/lost cannot be run")
	expect.Contains(t, "the removal of the volume's image", harness.Execute(t, n.Subcommand("images", "remove", data)).Stderr, pod.Name)

	// The next agent has another program for the handler, and the class has another handler.
	n.Kill()
	n.wrapper("lost")
	n.setClass("gpu", "later", nil)
	n.Env = append(n.Env, fmt.Sprintf("VKUBELET_RUNTIME_HANDLERS=gpu=%s,later=%s,lost=%s", n.wrapper("second"), n.wrapper("third"), n.path("bin/lost")))
	n.Start()
	pushData(t, n.Name+":1", registry.Files{"/models/name": registry.Text("two"), "/tool": {Data: []byte("#!/bin/sh\necho new")}})
	expect.Equal(t, "the running container's volume", n.exec(pod, `printf 'WORD=again\r\n' >/env/vars; cat /models/name`), "one")
	n.Release("crash")
	expect.Equal(t, "the second run", n.Notes("runs", 2)[1], "second:hello-again:unset:two:new:Read-only")
	root := "--root " + filepath.Join(n.StateDir(), "run", "runtime-gpu")
	expect.Contains(t, "the first program's calls", read(t, first+".calls"), " exec --process", fmt.Sprintf("%s delete --force %s_main_0", root, pod.UID))
	for waited, want := range map[*v1.Pod]string{unknown: "third\n", lost: "lost\n"} {
		expect.Equal(t, "the output of a pod that waited", n.Logs(n.Await(waited, "finish", harness.Finished)), want)
	}

	n.remove(pod)
	left, err := filepath.Glob(filepath.Join(n.StateDir(), "*", "run[st]*", string(pod.UID)+"*"))
	expect.NoError(t, err)
	expect.Equal(t, "its mounts and its runtime's state", left, nil)
}

func TestAHandlerAndAnImageVolumeOutlastOutages(t *testing.T) {
	long(t)
	t.Parallel()
	n := newNode(t)
	uplink := harness.NewProxy(t, images.Host)
	program := n.wrapper("gpu")
	n.Env = append(n.Env, "VKUBELET_RUNTIME_HANDLERS=gpu="+program, "VKUBELET_PLAIN_HTTP_REGISTRIES="+uplink.Address+","+images.Host)
	n.Start()
	pushData(t, n.Name+":1", registry.Files{"/name": registry.Text("one")})
	data := fromImage(uplink.Address+"/"+n.Name+":1", v1.PullAlways)
	pod := harness.Pin(n.handled(n.setClass("gpu", "gpu", nil), `note runs "$GPU:$(cat /data/name)"`+crashes))
	harness.Mount(pod, "data", data)
	pod = n.Run(pod)
	n.Notes("runs", 1)

	// Another pod's pull moves the tag.
	pushData(t, n.Name+":1", registry.Files{"/name": registry.Text("two")})
	later := n.pod("cat /data/name")
	harness.Mount(later, "data", data)
	n.prints(later, "two")

	// The wrapper must be asked again, though it rewrote the last run's variables.
	n.Proxy.Cut()
	uplink.Cut()
	n.Kill()
	n.write("bin/gpu", strings.Replace(read(t, program), "GPU=gpu", "GPU=again", 1))
	n.Launch()
	n.Release("crash")
	n.Notes("runs", 2)
	n.CutPower()
	n.Launch()
	expect.Equal(t, "the runs", n.Notes("runs", 3), []string{"gpu:one", "again:one", "again:one"})

	n.Stop()
	n.Env = append(n.Env, "VKUBELET_RUNTIME_HANDLERS=")
	harness.Succeed(t, n.Subcommand("reset"))
	expect.Contains(t, "the calls of reset", read(t, program+".calls"), fmt.Sprintf("delete --force %s_main_2", pod.UID))
}

func TestAStaticPodWaitsForItsClassAndDoctorNamesAMissingProgram(t *testing.T) {
	long(t)
	t.Parallel()
	n := newNode(t)
	expect.NoError(t, os.Mkdir(n.path("manifests"), 0o700))
	n.Env = append(n.Env, "VKUBELET_STATIC_POD_PATH="+n.path("manifests"), "VKUBELET_RUNTIME_HANDLERS=lost=/no/such/program")
	n.Start()
	expect.Contains(t, "doctor's output", harness.Execute(t, n.Subcommand("doctor")).Stdout, "the pods of lost will wait: /no/such/program cannot be run", "runtimeclasses")

	pod := n.handled(new(n.Name+"-plain"), `note static "$WORD:$(cat /data/name)"; `+idle)
	pod.APIVersion, pod.Kind, pod.Namespace, pod.Spec.NodeName = "v1", "Pod", n.Name, ""
	pod.Spec.InitContainers = []v1.Container{n.container("init", "echo WORD=file >/env/vars")}
	harness.Mount(pod, "env", emptyDir())
	harness.Mount(pod, "data", fromImage(pushData(t, n.Name+":1", registry.Files{"/name": registry.Text("image")}), ""))
	harness.MainOf(pod).Env = append(harness.MainOf(pod).Env, fromFile("WORD", "vars", false))
	manifest, err := json.Marshal(pod)
	expect.NoError(t, err)
	n.write("manifests/static.json", string(manifest))
	n.AwaitLog(`-plain\" not found`)
	n.setClass("plain", "runc", nil)
	expect.Equal(t, "what it saw", n.Notes("static", 1), []string{"file:image"})
}
