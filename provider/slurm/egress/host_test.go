package egress

import "testing"

func TestResolvConfNamesOnlyServersThatThePodReaches(t *testing.T) {
	for host, want := range map[string]string{
		"search site\nnameserver 10.0.0.1#first\r\nnameserver 127.0.0.1\nnameserver 10.0.0.2": "search site\nnameserver 10.0.0.1\nnameserver 10.0.0.2\n",
		"nameserver ::1\nnameserver\t127.0.0.53\nnameserver 10.0.0.1\noptions edns0\n":        "nameserver 192.0.0.3\nnameserver 10.0.0.1\noptions edns0\n",
	} {
		if got := ResolvConf(host); got != want {
			t.Errorf("%q became %q, want %q", host, got, want)
		}
	}
}
