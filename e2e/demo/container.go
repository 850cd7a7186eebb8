package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/relay"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

// playOnOwnMachine plays the container provider's demo in namespaces of its own.
func (d *demo) playOnOwnMachine() int {
	if err := machine.Install(d.modules); err != nil {
		return fail(err)
	}
	if why := tools.CheckContainers(); why != nil {
		return fail(fmt.Errorf("PROVIDER=container cannot run here: %w. Plain `make demo` runs anywhere, as any user", why))
	}
	door, err := hostListener()
	if err != nil {
		return fail(err)
	}
	return machine.Run(func(images *registry.Registry) int {
		return d.play(script{
			ip: machine.IP, env: machine.AgentEnv(),
			steps:   []step{func(ctx context.Context) error { return d.runWeb(ctx, images) }, d.visitWeb},
			suggest: func() error { return d.suggestForContainers(door) },
		})
	})
}

func (d *demo) runWeb(ctx context.Context, images *registry.Registry) error {
	announce("Building an OCI image, and pushing it to a local registry")
	server, err := os.ReadFile(d.web)
	if err != nil {
		return err
	}
	layer, err := registry.Files{"/web": {Data: server}}.Gzip()
	if err != nil {
		return err
	}
	image, err := registry.Image(registry.Config{Entrypoint: []string{"/web"}, User: "1000"}, layer)
	if err != nil {
		return err
	}
	name, err := images.Push("web:1", image)
	if err != nil {
		return err
	}
	fmt.Println(name)

	announce("Running the Deployment web")
	return d.deploy(ctx, v1.PodTemplateSpec{
		ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"app": "web"}},
		Spec:       v1.PodSpec{Containers: []v1.Container{{Name: "web", Image: name}}},
	})
}

func (d *demo) visitWeb(ctx context.Context) error {
	announce("Asking each pod over HTTP, at its own IP")
	pods, err := d.cluster.Client.CoreV1().Pods(namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, pod := range pods.Items {
		url := "http://" + net.JoinHostPort(pod.Status.PodIP, "8080")
		answer, err := get(url)
		if err != nil {
			return err
		}
		if !strings.Contains(answer, pod.Name) {
			return fmt.Errorf("%s is not pod %s: it said %q", url, pod.Name, answer)
		}
		fmt.Printf("%s  %s", url, answer)
	}
	return d.lookAtWeb(ctx)
}

func (d *demo) lookAtWeb(ctx context.Context) error {
	for _, args := range []string{"get pods -o wide", "logs deployment/web", "exec deployment/web -- /web /"} {
		announce("kubectl " + args)
		cmd := exec.CommandContext(ctx, d.tools.Kubectl, strings.Fields(args)...)
		cmd.Env = []string{"KUBECONFIG=" + d.cluster.Kubeconfig, "HOME=" + d.dir}
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		if err := cmd.Run(); err != nil {
			return fmt.Errorf("kubectl %s: %w", args, err)
		}
	}
	return nil
}

func get(url string) (string, error) {
	// Its own transport, since the default one would use the caller's proxy.
	response, err := (&http.Client{Transport: &http.Transport{}, Timeout: stepTimeout}).Get(url)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return string(body), err
}

func (d *demo) suggestForContainers(door net.Listener) error {
	config, err := d.cluster.Config(controlplane.Admin())
	if err != nil {
		return err
	}
	config.Host = "https://" + relay.Start(door, d.cluster.Address).Address
	// Root's own kubectl and files may be closed to the user behind sudo.
	kubeconfig, bin := filepath.Join(d.dir, "admin.kubeconfig"), filepath.Join(d.dir, "bin")
	kubectl, err := os.ReadFile(d.tools.Kubectl)
	if err != nil {
		return err
	}
	if err := errors.Join(
		controlplane.WriteKubeconfig(kubeconfig, config), os.Mkdir(bin, 0o755), os.WriteFile(bin+"/kubectl", kubectl, 0o755),
	); err != nil {
		return err
	}
	if uid, err := strconv.Atoi(os.Getenv("SUDO_UID")); err == nil {
		if err := os.Chown(kubeconfig, uid, -1); err != nil {
			return err
		}
	}
	fmt.Printf(`
  export KUBECONFIG='%s'
  export PATH='%s':"$PATH"

  kubectl get nodes,pods -o wide
  kubectl logs -f deployment/web
  kubectl exec deployment/web -- /web /etc
  kubectl scale deployment/web --replicas=5
  kubectl port-forward deployment/web 8080    # then open http://127.0.0.1:8080

The cluster is in a network namespace of its own, so it reaches no other registry,
and no pod's address answers out here. vkubelet's log is %s.
`, kubeconfig, bin, d.node.Log())
	return nil
}
