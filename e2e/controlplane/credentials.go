package controlplane

import (
	"cmp"
	"os"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/keyutil"
)

// User is an identity in a client certificate.
type User struct {
	Name   string
	Groups []string
}

// Admin may do anything.
func Admin() User { return User{Name: "admin", Groups: []string{"system:masters"}} }

// Node has what the Node authorizer grants the named node, and no more.
func Node(name string) User {
	return User{Name: "system:node:" + name, Groups: []string{"system:nodes"}}
}

// Config returns a client configuration for the user, with no rate limit.
func (c *ControlPlane) Config(user User) (*rest.Config, error) {
	pair, err := c.CA.Issue(user)
	if err != nil {
		return nil, err
	}
	return &rest.Config{
		Host:            "https://" + c.Address,
		TLSClientConfig: rest.TLSClientConfig{CAData: c.ServerCA.PEM, CertData: pair.Cert, KeyData: pair.Key},
		QPS:             -1,
	}, nil
}

// WriteKubeconfig saves a result of Config as a file that only its owner can read.
func WriteKubeconfig(path string, config *rest.Config) error {
	const name = "local"
	return clientcmd.WriteToFile(api.Config{
		Clusters:       map[string]*api.Cluster{name: {Server: config.Host, CertificateAuthorityData: config.CAData}},
		AuthInfos:      map[string]*api.AuthInfo{name: {ClientCertificateData: config.CertData, ClientKeyData: config.KeyData, Token: config.BearerToken}},
		Contexts:       map[string]*api.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	}, path)
}

// writeKeys makes the files that the programs' flags name.
func (c *ControlPlane) writeKeys() error {
	// etcd has an authority of its own: no certificate of the cluster opens it.
	etcdCA, err := NewAuthority("etcd-ca")
	if err != nil {
		return err
	}
	etcd, err := etcdCA.Issue(User{Name: "etcd"}, loopback)
	if err != nil {
		return err
	}
	serving, err := c.ServerCA.Issue(User{Name: "kube-apiserver"}, loopback, cmp.Or(c.opts.IP, loopback), serviceIP, "localhost", "kubernetes.default.svc")
	if err != nil {
		return err
	}
	kubeletClient, err := c.CA.Issue(User{Name: "kube-apiserver-kubelet-client", Groups: Admin().Groups})
	if err != nil {
		return err
	}
	tokenKey, err := keyutil.MakeEllipticPrivateKeyPEM()
	if err != nil {
		return err
	}
	caKey, err := keyutil.MarshalPrivateKeyToPEM(c.CA.key)
	if err != nil {
		return err
	}
	serverCAKey, err := keyutil.MarshalPrivateKeyToPEM(c.ServerCA.key)
	if err != nil {
		return err
	}
	for name, content := range map[string][]byte{
		"ca.crt": c.CA.PEM, "ca.key": caKey, "server-ca.crt": c.ServerCA.PEM, "server-ca.key": serverCAKey,
		"etcd-ca.crt": etcdCA.PEM, "tokens.key": tokenKey,
		"etcd.crt": etcd.Cert, "etcd.key": etcd.Key,
		"apiserver.crt": serving.Cert, "apiserver.key": serving.Key,
		"kubelet-client.crt": kubeletClient.Cert, "kubelet-client.key": kubeletClient.Key,
	} {
		if err := os.WriteFile(c.path(name), content, 0o600); err != nil {
			return err
		}
	}
	return nil
}
