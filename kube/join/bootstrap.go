package join

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	certificatesv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"
	certutil "k8s.io/client-go/util/cert"
	bootstrapapi "k8s.io/cluster-bootstrap/token/api"
	"k8s.io/cluster-bootstrap/token/jws"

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

const useFile provider.Fix = "join through " + fileVar + " instead, with a file that holds the server, its authority and the token"

// discover returns the cluster's authorities. Nothing vouches for the server yet,
// so the token is not sent.
func (s *Settings) discover(ctx context.Context, opts kube.ClientOptions) ([]byte, error) {
	if len(s.CAHashes) == 0 {
		return nil, settingErrorf(hashVar, "%s needs it", tokenVar)
	}
	ca, err := s.signedCA(ctx, kube.Cluster{Server: s.Server, Unverified: true}, opts)
	if err != nil {
		return nil, err
	}
	pinned := s.pinned(ca)
	if len(pinned) == 0 {
		// The server's own hash is left out, so that nobody pastes it in unchecked.
		return nil, settingErrorf(hashVar, "it does not match the authority of %s, so the hash is wrong or the server is not the one meant; "+
			"the token was not sent; %w", s.Server, provider.Fix("`kubeadm token create --print-join-command` prints the right values"))
	}
	// Others in the bundle, as during a rotation, count once a pinned one vouches for them.
	return s.signedCA(ctx, kube.Cluster{Server: s.Server, CA: pinned}, opts)
}

// signedCA reads the authorities in kube-public/cluster-info, if the token has signed it.
func (s *Settings) signedCA(ctx context.Context, cluster kube.Cluster, opts kube.ClientOptions) ([]byte, error) {
	anonymous, err := cluster.WithToken("")
	if err != nil {
		return nil, err
	}
	client, err := kube.NewClient(anonymous, opts)
	if err != nil {
		return nil, err
	}
	info, err := client.Heartbeat.CoreV1().ConfigMaps(metav1.NamespacePublic).Get(ctx, bootstrapapi.ConfigMapClusterInfo, metav1.GetOptions{})
	switch {
	case apierrors.IsUnauthorized(err):
		return nil, fmt.Errorf("the API server has anonymous access off, as k3s does, so its authority cannot be looked up; %w", useFile)
	case apierrors.IsForbidden(err), apierrors.IsNotFound(err):
		return nil, fmt.Errorf("the cluster does not publish kube-public/cluster-info as kubeadm does; %w", useFile)
	case err != nil:
		return nil, err
	}

	id, secret, _ := strings.Cut(s.Token, ".")
	content := info.Data[bootstrapapi.KubeConfigKey]
	signature, signed := info.Data[bootstrapapi.JWSSignatureKeyPrefix+id]
	if !signed {
		return nil, fmt.Errorf("kube-public/cluster-info is not signed for the token with ID %s, which is unknown or has expired; %w", id,
			makeToken+"; if the cluster runs no bootstrapsigner controller, "+useFile)
	}
	if !jws.DetachedTokenIsValid(signature, content, id, secret) {
		return nil, fmt.Errorf("the signature of kube-public/cluster-info does not match the token, so the token is mistyped or the server is not the one meant; %w", makeToken)
	}
	config, err := clientcmd.Load([]byte(content))
	if err != nil {
		return nil, fmt.Errorf("reading kube-public/cluster-info: %w", err)
	}
	for _, published := range config.Clusters {
		if len(config.Clusters) == 1 && len(published.CertificateAuthorityData) > 0 {
			return published.CertificateAuthorityData, nil
		}
	}
	return nil, fmt.Errorf("kube-public/cluster-info does not hold one cluster with its authority; %w", useFile)
}

// hashes are those of the public keys of a bundle's certificates. A bundle that
// cannot be read has none.
func hashes(bundle []byte) (all []string) {
	certs, _ := certutil.ParseCertsPEM(bundle)
	for _, cert := range certs {
		all = append(all, fmt.Sprintf("sha256:%x", sha256.Sum256(cert.RawSubjectPublicKeyInfo)))
	}
	return all
}

// pinned returns the part of a bundle that CAHashes name.
func (s *Settings) pinned(bundle []byte) (part []byte) {
	certs, _ := certutil.ParseCertsPEM(bundle)
	for i, hash := range hashes(bundle) {
		if encoded, err := certutil.EncodeCertificates(certs[i]); err == nil && slices.Contains(s.CAHashes, hash) {
			part = append(part, encoded...)
		}
	}
	return part
}

// pins reports whether CAHashes, if there are any, allow the bundle.
func (s *Settings) pins(bundle []byte) bool { return len(s.CAHashes) == 0 || len(s.pinned(bundle)) > 0 }

// shareAuthority is also true of two clusters that rely on the host's authorities.
func shareAuthority(a, b []byte) bool {
	return len(a)+len(b) == 0 || slices.ContainsFunc(hashes(a), func(hash string) bool { return slices.Contains(hashes(b), hash) })
}
