import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse.BodyHandlers;

/** Arguments: a key, a chat's body, the same as a stream, then each base URL. Prints the replies by lines. */
public class Chat {
    public static void main(String[] arguments) throws Exception {
        HttpClient client = HttpClient.newHttpClient(); // its default is to offer an upgrade to HTTP/2
        for (int index = 3; index < arguments.length; index++) {
            for (String body : new String[] {arguments[1], arguments[2].replace("GATE", "java" + index)}) {
                HttpRequest request = HttpRequest.newBuilder(URI.create(arguments[index] + "/chat/completions"))
                    .header("Authorization", "Bearer " + arguments[0])
                    .header("Content-Type", "application/json")
                    .POST(HttpRequest.BodyPublishers.ofString(body))
                    .build();
                var reply = client.send(request, BodyHandlers.ofInputStream()).body();
                new BufferedReader(new InputStreamReader(reply)).lines().forEach(System.out::println);
            }
        }
    }
}
