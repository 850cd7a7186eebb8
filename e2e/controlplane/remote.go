package controlplane

import (
	"context"
	"fmt"
	"os/exec"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
)

// remoteAccount names the ServiceAccount of deploy/kubernetes/remote.yaml, and its namespace.
const remoteAccount = "vkubelet"

// InstallRemote applies that manifest, as an operator would, and returns its account's
// credentials once they work.
func (c *ControlPlane) InstallRemote(ctx context.Context, manifest string) (*rest.Config, error) {
	cmd := exec.CommandContext(ctx, c.opts.Tools.Kubectl, "create", "--validate=false", "--filename="+manifest)
	cmd.Env = []string{"KUBECONFIG=" + c.Kubeconfig, "HOME=" + c.opts.Dir}
	if output, err := cmd.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("kubectl create: %w\n%s", err, output)
	}
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{ExpirationSeconds: new(int64(24 * 60 * 60))}}
	token, err := c.Client.CoreV1().ServiceAccounts(remoteAccount).CreateToken(ctx, remoteAccount, request, metav1.CreateOptions{})
	if err != nil {
		return nil, err
	}
	config := &rest.Config{Host: "https://" + c.Address, BearerToken: token.Status.Token, TLSClientConfig: rest.TLSClientConfig{CAData: c.ServerCA.PEM}}
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	return config, c.apiServer.Await(ctx, func(ctx context.Context) error {
		_, err := client.CoreV1().Nodes().List(ctx, metav1.ListOptions{Limit: 1})
		return err
	})
}
