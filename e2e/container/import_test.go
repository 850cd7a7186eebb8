package container

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/provider"
)

func TestAnImportedImageServesPodsUntilItIsRemoved(t *testing.T) {
	t.Parallel()
	const image = "example.com/imported:1"
	n := newNode(t)
	// A look at a node that has yet to join must not open the provider, which would bind the state directory.
	n.Proxy.Cut()
	n.Launch()
	expect.Eventually(t, "the list of images", func(context.Context) error { return n.Subcommand("images").Run() })
	expect.Contains(t, "the refusal", harness.Execute(t, n.Subcommand("images", "remove", image)).Stderr, "no such image")
	_, err := os.Stat(filepath.Join(n.StateDir(), "images"))
	expect.Equal(t, "whether there is no image store", os.IsNotExist(err), true)
	n.Stop()
	n.Proxy.Restore()
	n.Start()
	// It is more than pipes and sockets buffer, so that writing half of it means that the agent is reading.
	noise := make([]byte, 8<<20)
	rand.Read(noise)
	var archive bytes.Buffer
	expect.NoError(t, tarball.Write(name.MustParseReference(image), build(t, registry.Config{}, registry.Files{"/noise": {Data: noise}}), &archive))
	listed := func(node *v1.Node) bool {
		return slices.ContainsFunc(node.Status.Images, func(img v1.ContainerImage) bool { return slices.Contains(img.Names, image) })
	}
	wantEmptyStore := func() {
		t.Helper()
		left, err := filepath.Glob(filepath.Join(n.StateDir(), "images", "*", "*"))
		expect.NoError(t, err)
		expect.Equal(t, "what is in the image store", left, nil)
	}

	cut := n.Subcommand("images", "import", "-")
	stdin, err := cut.StdinPipe()
	expect.NoError(t, err)
	expect.NoError(t, cut.Start())
	_, err = stdin.Write(archive.Bytes()[:archive.Len()/2])
	expect.NoError(t, err)
	n.Kill()
	n.Start()
	expect.NoError(t, stdin.Close())
	if cut.Wait() == nil {
		t.Error("an import succeeded though the agent was killed")
	}
	wantEmptyStore()

	pod := n.podOf(image, idle)
	harness.MainOf(pod).ImagePullPolicy = v1.PullNever
	pod = n.Create(pod)
	n.waits(pod, "ErrImageNeverPull")
	expect.NoError(t, os.WriteFile(n.path("image.tar"), archive.Bytes(), 0o600))
	expect.Contains(t, "the import's output", harness.Succeed(t, n.Subcommand("images", "import", n.path("image.tar"))), image)
	n.Await(pod, "run", harness.Ready)
	n.AwaitNode("list the image", listed)

	var list struct{ Items []provider.Image }
	expect.NoError(t, json.Unmarshal([]byte(harness.Succeed(t, n.Subcommand("images", "-o", "json"))), &list))
	user := pod.Namespace + "/" + pod.Name
	if len(list.Items) != 1 || !list.Items[0].Imported || !slices.Equal(list.Items[0].Pods, []string{user}) {
		t.Errorf("the images are %+v", list.Items)
	}
	expect.Contains(t, "the refusal", harness.Execute(t, n.Subcommand("images", "remove", image)).Stderr, "in use by pod "+user)

	n.remove(pod)
	expect.Eventually(t, "the image's removal", func(context.Context) error { return n.Subcommand("images", "remove", image).Run() })
	n.AwaitNode("drop the image", func(node *v1.Node) bool { return !listed(node) })
	wantEmptyStore()
}
