package join

import (
	"context"
	"fmt"

	certificatesv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/provider"
)

// Check tries the token or the bootstrap kubeconfig as far as is possible without
// making a CSR. Its error says how to fix what it finds.
func (s *Settings) Check(ctx context.Context, opts kube.ClientOptions) error {
	client, err := s.bootstrapClient(ctx, opts)
	if err != nil {
		return err
	}
	denied, err := client.Denied(ctx, kube.Right{Verbs: []string{"create", "get", "watch"}, Group: certificatesv1.GroupName, Resource: "certificatesigningrequests"})
	if err != nil {
		return s.explain(err)
	}
	if len(denied.Verbs) > 0 {
		return fmt.Errorf("the bootstrap credentials may not %s CSRs; %w", denied.Verbs[0], grantRequests)
	}
	return certificateRequest{purpose: joining, dir: s.Dir, nodeName: s.NodeName}.checkPending(ctx, client)
}

const grantRequests provider.Fix = "allow it with `kubectl create clusterrolebinding vkubelet-bootstrap --clusterrole=system:node-bootstrapper --group=system:bootstrappers`"

// explain adds the remedy to an error of a bootstrap client.
func (s *Settings) explain(err error) error {
	switch {
	case apierrors.IsUnauthorized(err) && s.Token != "":
		return fmt.Errorf("the API server does not accept the token, which is wrong or has expired; %w", makeToken)
	case apierrors.IsUnauthorized(err):
		return fmt.Errorf("the API server does not accept the credentials in %s; %w", s.BootstrapKubeconfig,
			provider.Fix("put a new token there, such as `kubeadm token create` or `k3s token create` makes"))
	case apierrors.IsForbidden(err):
		return fmt.Errorf("%w; %w", err, grantRequests)
	}
	return err
}

// bootstrapClient reads the bootstrap kubeconfig anew each time, so that it can be
// replaced under an agent that waits.
func (s *Settings) bootstrapClient(ctx context.Context, opts kube.ClientOptions) (*kube.Client, error) {
	if !s.CanJoin() {
		return nil, fmt.Errorf("there is no token to join with; %w", makeToken)
	}
	if s.Token == "" {
		creds, problem := s.fromFile()
		if problem != nil {
			return nil, fmt.Errorf("%s: %w", problem.Variable, problem.Err)
		}
		return kube.NewClient(creds, opts)
	}
	cluster := s.knownCluster()
	if cluster == nil {
		ca, err := s.discover(ctx, opts)
		if err != nil {
			return nil, err
		}
		cluster = &kube.Cluster{Server: s.Server, CA: ca}
	}
	creds, err := cluster.WithToken(s.Token)
	if err != nil {
		return nil, err
	}
	return kube.NewClient(creds, opts)
}
