package main

import (
	"errors"
	"os"
	"path/filepath"

	"github.com/vkubelet/vkubelet/e2e/registry"
)

// dnsPrograms go into the images of the DNS tests.
func dnsPrograms() []string { return []string{"dig", "nslookup", "getent"} }

// firewallPrograms go into those of kube-proxy and flannel. As they are the hosts' own, all use the same tables.
func firewallPrograms() []string {
	return []string{"iptables", "iptables-save", "iptables-restore", "ip6tables", "ip6tables-save", "ip6tables-restore"}
}

// pushImages is pushStandIns with what the add-ons and the network tests need besides.
func (a addOns) pushImages(images *registry.Registry, agnhostPath string) error {
	dns, err := registry.Programs(dnsPrograms()...)
	if err != nil {
		return err
	}
	dns["/etc/nsswitch.conf"] = registry.Text("hosts: files dns\n")
	firewall, err := firewallFiles()
	if err != nil {
		return err
	}
	var errs [4]error
	var kubeProxy, coreDNS, flannel, plugin registry.Files
	kubeProxy, errs[0] = programAt("/usr/local/bin/kube-proxy", a.programs.kubeProxy)
	coreDNS, errs[1] = programAt("/coredns", a.programs.coreDNS)
	flannel, errs[2] = programAt("/opt/bin/flanneld", a.programs.flannel.Daemon)
	plugin, errs[3] = programAt("/flannel", a.programs.flannel.Plugin)
	if err := errors.Join(errs[:]...); err != nil {
		return err
	}
	if err := pushStandIns(images, agnhostPath, dns, coreDNS); err != nil {
		return err
	}
	return pushAll(images, []standIn{
		{[]string{"jessie-dnsutils:1.7"}, registry.Config{Cmd: []string{"sh"}}, []registry.Files{dns}},
		{[]string{"kube-proxy:" + a.version}, registry.Config{}, []registry.Files{firewall, kubeProxy}},
		{[]string{"coredns:local"}, registry.Config{Entrypoint: []string{"/coredns"}}, []registry.Files{coreDNS}},
		{[]string{"flannel:local"}, registry.Config{}, []registry.Files{firewall, flannel}},
		{[]string{"flannel-cni-plugin:local"}, registry.Config{}, []registry.Files{plugin}},
	})
}

// programAt holds one of this machine's programs at another path, and the libraries that it loads.
func programAt(path, program string) (registry.Files, error) {
	files, err := registry.Programs(program)
	if err != nil {
		return nil, err
	}
	files[path] = files["/bin/"+program]
	delete(files, "/bin/"+program)
	return files, nil
}

// firewallFiles adds what iptables loads only as it runs: its extensions, and their library of mathematics.
func firewallFiles() (registry.Files, error) {
	files, err := registry.Programs(firewallPrograms()...)
	if err != nil {
		return nil, err
	}
	var paths []string
	for _, pattern := range []string{"/usr/lib*/xtables/*.so", "/usr/lib/*/xtables/*.so", "/usr/lib*/libm.so.6", "/usr/lib/*/libm.so.6"} {
		matches, _ := filepath.Glob(pattern) // The patterns are well formed.
		paths = append(paths, matches...)
	}
	for _, path := range paths {
		data, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		files[path] = registry.File{Data: data}
	}
	return files, nil
}
