/* A directory service with one user. The file that FLAKY names says whether it is "up", "down" or "mute". */
#include <errno.h>
#include <nss.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int mood(void) {
    FILE *file = fopen(getenv("FLAKY"), "r");
    int first = file ? fgetc(file) : 'd';
    if (file) fclose(file);
    return first;
}

static enum nss_status answer(int matches, struct passwd *entry, int *error) {
    while (mood() == 'm') usleep(10000);
    *error = ENOENT;
    if (mood() != 'u') return NSS_STATUS_UNAVAIL;
    if (!matches) return NSS_STATUS_NOTFOUND;
    *entry = (struct passwd){"ada", "x", 61004, 61004, "", "/", "/bin/sh"};
    return NSS_STATUS_SUCCESS;
}

enum nss_status _nss_flaky_getpwuid_r(uid_t uid, struct passwd *entry, char *strings, size_t size, int *error) {
    return answer(uid == 61004, entry, error);
}

enum nss_status _nss_flaky_getpwnam_r(const char *name, struct passwd *entry, char *strings, size_t size, int *error) {
    return answer(!strcmp(name, "ada"), entry, error);
}

/* Preloaded, it takes the place of nsswitch.conf for that process alone. */
__attribute__((constructor)) static void enlist(void) {
    __nss_configure_lookup("passwd", getenv("FLAKY_ORDER") ? getenv("FLAKY_ORDER") : "files flaky");
}
